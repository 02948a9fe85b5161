"""Finds credentials in command lines, shell scripts, URLs, headers, JSON and messages.

The words of a command are searched as one text, with a NUL before each. No pattern here may
take more than linear time: each either cannot fail once it has started, or has a bounded length.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator

from scaleprof._masking.names import (
    LONGEST_JUDGED,
    NAME_HINTS,
    Suspicion,
    is_credential,
    is_plural,
    is_switch,
    looks_random,
    suspicion_of,
)

MASK = "***"
Span = tuple[int, int]

# Patterns are compiled at their first use, since most runs need none of them.
compiled: Callable[[str], re.Pattern[str]] = functools.cache(re.compile)

# How the tokens of well-known services start, by the characters that follow.
_BEFORE_LETTERS_AND_DIGITS = (
    *("hf_", "api_org_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "npm_", "gsk_", "r8_", "dapi"),
    *("sk_live_", "sk_test_", "rk_live_", "whsec_"),
)
_BEFORE_ANY_WORD = (
    *("sk-", "github_pat_", "glpat-", "xoxb-", "xoxp-", "xoxa-", "xoxs-", "xapp-", "AIza"),
    *("ya29.", "GOCSPX-", "pypi-Ag", "nvapi-", "xai-", "pplx-", "wandb_v1_", "lsv2_", "dckr_pat_"),
    *("hvs.", "tskey-", "AGE-SECRET-KEY-"),
)
_SHAPE = rf"""(?x)(?<![A-Za-z\d])(?:
    (?:{"|".join(_BEFORE_LETTERS_AND_DIGITS)})(?P<plain>[A-Za-z\d]{{16,}})
  | (?:{"|".join(map(re.escape, _BEFORE_ANY_WORD))})(?P<word>[A-Za-z\d_-]{{16,}})
  | A[KS]IA[A-Z\d]{{16,}}
  | (?<![_-])(?:eyJ[\w-]{{8,}}|SG)\.[\w-]{{8,}}\.[\w-]{{8,}}
)"""
_WEBHOOK = (
    r"(?:hooks\.slack\.com.\w{1,20}|discord(?:app)?\.com.api.webhooks|api\.telegram\.org)[/|]"
    r"([\w/|:-]{20,})"
)
_PRIVATE_KEY = r"(?s)PRIVATE KEY(?: BLOCK)?-----(.*?)(-----|\Z)"
# Passwords are often not escaped, so one may hold an @ or a slash. A port is no password.
# The names of a trace's annotations have bars for slashes.
_URL_USER = r"""(?x):(?://|\|\|)(?P<user>[^\s\0/:"'?\#\[]{0,200})(?:
    :(?P<password>[^\s\0/"]{1,2000}|(?!\d*[/?\#,])[^\s\0"@]{1,200})@(?!sha256:) | @)"""
_BARE_USER = r"""(?x)(?:(?<![\w:/.-])[\w.-]{1,64}: | jdbc:oracle:\w{3,4}:\w{1,64}/)
    ([^\s\0/"'@]{1,200})@(?:tcp\(|(?://)?[\w.-]{1,200}:\d)"""
_BEARER = r"\b[Bb]earer +([\w.~+/=-]{8,})"

_GAP = r"[ \t\0]"
_LATER = rf"\b(?:[^\n;|&]{{0,300}}?){_GAP}"
# What comes before a password that has no name of its own.
_UNNAMED = rf"""(?x)(?<![\w-])(?:
    (?:-[a-zA-Z]{{0,4}}[uU]|--(?:proxy-|basic-)?(?:user|auth))(?:{_GAP}{{1,9}}|=)?
        (?P<quote>["']?)(?!\d+:\d)[\w.@\\-]{{0,100}}:(?![/:])
  | (?:mysql\w{{0,9}}|mariadb){_LATER}-p
  | (?:sshpass|mongo\w{{0,9}}|login){_LATER}-p{_GAP}{{0,9}}
  | redis-cli{_LATER}-a{_GAP}{{1,9}}
  | wandb{_GAP}login(?:{_GAP}--\w{{1,20}}){{0,3}}{_GAP}(?=\w{{20}})
  | -pass(?:in|out)?{_GAP}pass:
  | (?:PASSWORD|SECRET|IDENTIFIED[ ]BY)[ ](?=')
  | echo[ ](?:-n[ ])?(?=[^\n\0|;&]{{1,2000}}\|[^\n\0|;&]{{0,200}}--(?:password-stdin|with-token))
)"""

# Each text in which something can be found holds one of these, in lower case.
_HINTS = (
    *NAME_HINTS,
    *(start.lower() for start in (*_BEFORE_LETTERS_AND_DIGITS, *_BEFORE_ANY_WORD)),
    *("akia", "asia", "eyj", "sg.", "hooks", "telegram", "@", "identified", "sig=", "signature="),
    *("-u", "curl", "mysql", "mariadb", "mongo", "login", "redis-cli"),
)

_QUOTE = r"""'"'"'|'\\''|\\{0,7}["']"""  # the first two are a shell's quote within quotes
_NAMED = rf"""(?x)(?<![\w.-])(?P<name>[\w.-]+)(?:
    (?P<closed>(?:{_QUOTE})\]?)?(?P<before>[ \t]*)(?P<sign>=(?!=)|:(?!:|//))(?P<after>[ \t]*)
  | (?P<comma>(?:{_QUOTE}),[ \t]*)(?={_QUOTE})
  | \0 | (?:[ \t]|\\\n)+
)"""
_OPENING = rf"[bru]?({_QUOTE})"
_QUOTED = {
    '"': r'(?:[^"\\\n\0]|\\.)*',
    "'": r"""(?:[^'\n\0]|'"'"'|'\\'')*""",
}
# A comma, a semicolon or an ampersand ends it only before another setting or command.
_UNQUOTED = r"""(?:[^\s\0"'\\,;&]|\\[^"'\n\0]|[,;&](?![\s\0"'&]|\Z|[\w .-]{1,64}=|\w{1,64}:))*"""
_TO_END_OF_WORD = r"[^\0]*"
_TO_END_OF_HEADER = r"""(?:[^\n\0"'\\]|\\[^"'\n\0])*"""
_LIST = r"[^\]\n\0]*"
_SCHEME = r"(?i)(?:bearer|basic|token|digest|bot|api-?key|key|negotiate|ntlm)(?: +|$)"
# Examples of code in a docstring: attributes, types and calls.
_CODE = r"(?:os|self|args|config|cfg|settings)\.[a-z_]|(?:str|bytes|bool|int|Optional|Annotated)\b"
_CALL = r"[A-Za-z_.]{1,64}\("
_SIGNATURES = ("sig", "signature", "x-amz-signature", "x-goog-signature")
_LONG_HEADERS = ("authorization", "proxy-authorization", "cookie", "set-cookie")
# What follows an option in a sentence about it.
_PROSE = (
    "a|an|and|are|argument|as|but|can|cannot|flag|for|from|has|if|in|instead|is|may|must|needs"
    "|not|of|option|or|parameter|required|requires|should|the|to|was|when|which|will|with|without"
)
_OPTION = r"--|-[A-Za-z_]{0,12}(?![^\s\0=])|-[a-zA-Z]\d{1,4}\b"  # unlike a value that starts with -
# From the end of an option's value to the next word, unless that is a shell's operator.
_BETWEEN_VALUES = rf"""\0|(?:{_QUOTE})? +(?!\d[<>])(?=[\w"'\\])"""
_BEFORE_A_NAME = 100  # characters that are looked at


def may_hold_credentials(text: str) -> bool:
    """Far quicker than a search."""
    return any(map(text.lower().__contains__, _HINTS))


def hint_positions(text: str) -> list[int]:
    """In order. Only the parts of a text that have one need a search."""
    lower, positions = text.encode("ascii", "replace").lower(), []
    for hint in map(str.encode, _HINTS):
        position = -1
        while (position := lower.find(hint, position + 1)) >= 0:
            positions.append(position)
    return sorted(positions)


def mask_text(text: str) -> str:
    return masked(text, credential_spans)


def masked(text: str, find: Callable[[str], Iterable[Span]]) -> str:
    """Masking again changes nothing, so a text compares equal however often it was saved."""
    for _ in range(4):  # a mask can remove a quote, and so change how the rest is read
        if not may_hold_credentials(text) or text == (text := _hidden(text, find(text))):
            break
    return text


def _hidden(text: str, spans: Iterable[Span]) -> str:
    joined: list[list[int]] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    pieces, done = [], 0
    for start, end in joined:
        *lines, last = text[start:end].split("\n")
        masks = [_mask(line.removesuffix("\\")) + "\\" * line.endswith("\\") for line in lines]
        pieces += [text[done:start], "\n".join([*masks, _mask(last)])]
        done = end
    return "".join([*pieces, text[done:]])


def _mask(line: str) -> str:
    return line[: len(line) - len(line.lstrip())] + MASK if line.strip() else line


def credential_spans(text: str) -> Iterator[Span]:
    yield from unmistakable_spans(text)
    for match in compiled(_BEARER).finditer(text):
        if is_credential(match[1].rstrip("."), Suspicion.FAIR):
            yield match.span(1)
    yield from _values(text, _UNNAMED, _unnamed_value)
    yield from _values(text, _NAMED, _named_value)


def unmistakable_spans(text: str) -> Iterator[Span]:
    """Of what is a credential wherever it stands: by its shape, or by its place in a URL."""
    for match in compiled(_SHAPE).finditer(text):
        if _is_generated(match):
            yield match.span()
    for match in compiled(_PRIVATE_KEY).finditer(text):
        base64 = r"(?<!\\)[A-Za-z\d+/=]" + ("+" if match[2] else "{16,}")
        yield from (each.span() for each in compiled(base64).finditer(text, *match.span(1)))
    yield from (match.span(1) for match in compiled(_WEBHOOK).finditer(text))
    if "@" not in text:
        return
    for match in compiled(_URL_USER).finditer(text):
        if looks_random(match["user"]):
            yield match.span("user")
        if is_credential(match["password"] or "", Suspicion.PASSWORD):
            yield match.span("password")
    for match in compiled(_BARE_USER).finditer(text):
        if is_credential(match[1], Suspicion.PASSWORD):
            yield match.span(1)


def _is_generated(shape: re.Match[str]) -> bool:
    """Unlike hf_AutoModelForCausalLM or sk-learn-pipeline-example."""
    if rest := shape["plain"]:
        return len(rest) >= 30 or not rest.isalpha() or rest.islower() or looks_random(rest)
    if rest := shape["word"]:
        is_mixed = not rest.islower() and any(map(str.isdigit, rest))
        return is_mixed or bool(re.search(r"[A-Za-z\d]{16}|\d{9}", rest))
    return True


def credential_in(value: str, suspicion: Suspicion) -> int | None:
    """Where it starts in the value: after a scheme such as Bearer. None if there is none."""
    scheme = compiled(_SCHEME).match(value)
    start = scheme.end() if scheme else 0
    return start if is_credential(value[start:], suspicion) else None


# A value's start, the pattern of its extent, and what its name says.
_Value = tuple[int, str, Suspicion]


def _values(
    text: str, pattern: str, value_after: Callable[[re.Match[str]], _Value | None]
) -> Iterator[Span]:
    """A value that stays is searched in turn, so only its start is read to judge it."""
    position = 0
    while match := compiled(pattern).search(text, position):
        position = match.end()
        if not (value := value_after(match)):
            continue
        start, extent, suspicion = value
        judged = _extent(text, start, extent, start + LONGEST_JUDGED)
        if (offset := credential_in(judged, suspicion)) is not None:
            position = start + len(_extent(text, start, extent, len(text)))
            yield start + offset, position
            if match.groupdict().get("name", "").startswith("--") and not match["sign"]:
                for span in _further_values(text, position, match["name"]):
                    position = span[1]
                    yield span


def _further_values(text: str, position: int, option: str) -> Iterator[Span]:
    """As in `--api-keys A B`. A singular option may take several too, as vLLM's --api-key does.

    There a value cannot be told from a positional argument, so it must look like a key.
    """
    while gap := compiled(_BETWEEN_VALUES).match(text, position):
        start, extent = gap.end(), _TO_END_OF_WORD
        if gap[0] != "\0":
            start, extent = _quoted(text, start) or (start, _UNQUOTED)
        value = _extent(text, start, extent, len(text))
        if is_plural(option):
            is_value = is_credential(value, suspicion_of(option, True))
        else:
            is_value = looks_random(value[:LONGEST_JUDGED]) and not re.search(r"[/.]|=\w", value)
        if not is_value or value.startswith("-") or re.fullmatch(_PROSE, value):
            return
        position = start + len(value)
        yield start, position


def _extent(text: str, start: int, pattern: str, limit: int) -> str:
    match = compiled(pattern).match(text, start, limit)
    value = match[0] if match else ""
    if pattern == _UNQUOTED and not (bare := value.rstrip(")]}`.")).endswith("\\"):
        return bare  # those belong to the sentence or the brackets around it
    return value


def _unnamed_value(match: re.Match[str]) -> _Value | None:
    text, start = match.string, match.end()
    if quote := match["quote"]:
        return start, _QUOTED[quote], Suspicion.PASSWORD
    if text.endswith("\0", 0, match.start()) and " " not in match[0]:
        return start, _TO_END_OF_WORD, Suspicion.PASSWORD
    return *(_quoted(text, start) or (start, _UNQUOTED)), Suspicion.PASSWORD


def _quoted(text: str, start: int) -> tuple[int, str] | None:
    """The start and the extent of a value in quotes."""
    if not (opening := compiled(_OPENING).match(text, start)):
        return None
    quote = opening[1]
    return opening.end(), _QUOTED.get(quote) or rf"(?:(?!{re.escape(quote)})[^\n\0])*"


def _named_value(match: re.Match[str]) -> _Value | None:
    name = match["name"]
    if not suspicion_of(name, True) and name.lower() not in _SIGNATURES:
        return None
    before = match.string[max(0, match.start() - _BEFORE_A_NAME) : match.start()]
    if match["sign"] == "=" and not (match["closed"] or match["before"] or match["after"]):
        return _assigned_value(match, before)
    if match["sign"]:
        return _entry_value(match, before)
    return _value_of_option(match, before)


def _assigned_value(match: re.Match[str], before: str) -> _Value | None:
    """After NAME=, in a command, a script, a URL or a connection string."""
    text, name, start = match.string, match["name"], match.end()
    suspicion = suspicion_of(name, True)
    if before.endswith(("?", "&", "&amp;")) and name.lower() in _SIGNATURES:
        suspicion = Suspicion.KEY
    if _is_whole_word(before):
        return start, _TO_END_OF_WORD, suspicion
    if (quote := before[-1:]) in _QUOTED and (name[0] == "-" or text.startswith(quote, start)):
        return start, _QUOTED[quote], suspicion
    if quoted := _quoted(text, start):
        is_keyword = name[0] != "-" and before.rstrip().endswith(("(", ","))
        return *quoted, suspicion_of(name, not is_keyword)
    if compiled(r"\{[^{}\s\0\"']{1,200}\}").match(text, start):  # as ODBC quotes
        return start + 1, "[^}]*", suspicion
    code = _CODE if suspicion == Suspicion.PASSWORD else f"{_CODE}|{_CALL}"
    return None if compiled(code).match(text, start) else (start, _UNQUOTED, suspicion)


def _is_whole_word(before: str) -> bool:
    """Whether a name starts a word of a command that is not a shell's script."""
    word = compiled(r"(\0-\w*c)?\0[\w.+~@/:=-]*\Z").search(before)
    return word is not None and not word[1]


def _entry_value(match: re.Match[str], before: str) -> _Value | None:
    """After `name:` or `name =`, in a header, JSON, YAML, an INI file or code."""
    text, name, start = match.string, match["name"], match.end()
    suspicion = suspicion_of(name, bool(match["closed"]))
    if name.lower() in _LONG_HEADERS and match["sign"] == ":" and not match["closed"]:
        extent = _TO_END_OF_WORD if _is_whole_word(before) else _TO_END_OF_HEADER
        is_prose = name.islower() and re.search(r"\n[ \t]+\Z", before)  # a docstring's argument
        if not (is_prose or _quoted(text, start)):
            return start, extent, suspicion
    if quoted := _quoted(text, start):
        is_closing = not match["closed"] and text[quoted[0] : quoted[0] + 1] in " ),;\n"
        return None if is_closing else (*quoted, suspicion)  # as in read -p "Password: " word
    if compiled(rf"\[ ?(?:{_QUOTE})").match(text, start):
        return start + 1, _LIST, suspicion if suspicion >= Suspicion.KEY else Suspicion.NONE
    if match["closed"]:  # JSON has no other text without quotes, and in code it is a variable
        return start, r"\d*", suspicion
    if _is_whole_word(before) and not before.endswith(("/", ":")):
        return start, _TO_END_OF_WORD, suspicion
    is_header = "-" in name[1:] and not before.endswith("/")
    starts_entry = re.search(r"(?:\A|[\n\0{,;\"']|\n[ \t]*-|-H|header=)[ \t]*\Z", before)
    # In a sentence, more words would follow.
    ends_entry = compiled(r"""(?:\w{3,6} )?[^\s\0"'({]{1,4000} ?(?:[\n\0"']|\Z|(?<=[,;}]))""")
    value = ends_entry.match(text, start) if is_header or starts_entry else None
    if not value or compiled(_CODE).match(text, start):
        return None
    if compiled(_SCHEME).match(value[0]):
        return start, _TO_END_OF_HEADER, suspicion
    return None if " " in value[0].strip() else (start, _UNQUOTED, suspicion)


def _value_of_option(match: re.Match[str], before: str) -> _Value | None:
    """The word after --name or `set name`, or the default in getenv("NAME", "default")."""
    text, name, start = match.string, match["name"], match.end()
    is_getter = match["comma"] and re.search(r"(?:get|env|default)\(\W+\Z", before)
    suspicion = suspicion_of(name, True)
    if name[0] == "-" or is_getter:
        limit = Suspicion.SLIGHT if is_switch(name) else suspicion
    elif re.search(r"\bset[ \0]\Z", before):
        limit = suspicion if "_" in name else Suspicion.SLIGHT
    elif "." in name and name.isupper() and suspicion >= Suspicion.KEY:
        limit = Suspicion.FAIR  # as yacs takes MODEL.API_KEY and its value
    else:
        return None
    suspicion = min(suspicion, limit)
    if compiled(_OPTION).match(text, start):
        return None
    if match[0].endswith("\0"):
        return start, _TO_END_OF_WORD, suspicion
    if quoted := _quoted(text, start):
        return None if text.startswith("-", quoted[0]) else (*quoted, suspicion)
    if compiled(rf"(?:{_PROSE})(?![^\s,.])|[|&<>(\[]").match(text, start):
        return None
    return start, _UNQUOTED, suspicion
