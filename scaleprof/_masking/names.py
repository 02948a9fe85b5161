"""Whether a value is a credential, judged by its name and by what it looks like."""

import enum
import functools
import re


class Suspicion(enum.IntEnum):
    """What a name says about its value. The higher it is, the fewer values stay."""

    NONE = 0  # max_tokens, tokenizer, cache_key
    SLIGHT = 1  # key, key_file, eos_token: only a value that looks random is masked
    FAIR = 2  # ACME_KEY, token: plain words and paths stay
    KEY = 3  # api_key, --token: paths, small numbers and a tokenizer's special tokens stay
    PASSWORD = 4


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each name that can be suspected holds one of these.
NAME_HINTS = ("key", "token", "pass", "pw", "secret", "auth", "cred", "cookie", "jwt", "bearer")

_PASSWORDS = ("password", "passwd", "passphrase", "passcode", "secret", "sshpass", "requirepass")
_LOOSE_NAMES = _words("auth cookie cookies credential credentials creds secrets")
# What makes a key or a token a credential, when it stands just before that word.
_CREDENTIAL_KINDS = _words(
    """access account admin anthropic api app application auth aws azure bearer bot client
    cohere comet consumer crypto decryption deploy discord encryption fernet gcp gemini gh github
    gitlab google groq hf hmac hub huggingface jwt kaggle license master mistral mlflow neptune npm
    oauth openai private pypi refresh sas secret security service session shared signing slack ssh
    stripe subscription telegram tls vault wandb webhook"""
)
# What makes it a piece of text or an index.
_OTHER_KINDS = {
    "token": _words(
        """audio begin blank boi bos class cls decoder delimiter drop encoder end eod eoi eol eom
        eos eot first image initializer input instance keep label last mask max min n num output pad
        padding per placeholder prefix prev sep sos special split start stop suffix target text top
        trigger unk unknown video vision"""
    ),
    "key": _words(
        """audio class column config data dataset dict env feature field first foreign group header
        hot id image index input join label last layer lookup loss mask max meta metric min model n
        num output past per primary prng query random rng sort split state target task text video"""
    ),
}
# What makes it no secret even if it looks random.
_PUBLIC_KINDS = _words("cache hash idempotency next object page partition pub public routing shard")
_PASSWORD_OWNERS = _CREDENTIAL_KINDS | _words(
    """basic database db email ftp http imap key keystore ldap login mail mongo mysql pg postgres
    proxy rabbitmq redis registry root sftp smtp sql store user"""
)
# They leave the meaning of the word before them, as in SECRET_KEY_BASE or HF_TOKEN_PROD.
_VARIANTS = _words(
    """b64 backup base base64 bytes default dev hash hex live new old pem prod production raw read
    staging str string test v value write"""
)
_SWITCHES = _words("allow ask disable enable has hide is no prompt require show skip use with")

_NO_VALUES = _words("true false none null nil yes no on off auto ...")
# Compiled at their first use, since most runs need none of them.
_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+(?:64)?"
_REFERENCE = r"\$(?:[A-Z_][A-Z\d_]*|[a-z_]+|\d|\{[\w.:]*\}?|\(.*)|\{\{.*"
_SPECIAL_TOKEN = r"<.*>|\|.*\||\[/?[A-Za-z_]+\d*\]?|##\w+|-?\d{1,4}(?:\.\d+)?"
_PATH = r"(?:~|\.{0,2})/[\w./~@-]*|[\w./-]+\.(?:pem|key|json|txt|ya?ml|p12|crt|pub|env)"
_PLAIN_WORD = r"[A-Z]?[a-z]{1,14}(?:[A-Z][a-z]{1,14})?|[A-Z]{1,14}"
_PLAIN_WORDS = rf"[_\W]{{0,2}}(?:(?:{_PLAIN_WORD})(?:[_:,]+|$))+|[\w-]*[./][\w./-]*|.*[ *].*"
_CALLED_A_SECRET = r"(?i)[^_\W]secret|secret[-\da-rt-z]"  # unlike the name client_secret
_UUID = r"[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}"
_SHORTEST_GUESSED = 6
LONGEST_JUDGED = 200  # of a longer value only the start is looked at


@functools.lru_cache(maxsize=4096)
def suspicion_of(name: str, is_setting: bool = False) -> Suspicion:
    """Options, variables of the environment and constants are settings.

    In other code, a bare `key` or `token` is nearly always an index or a piece of text.
    """
    if not any(hint in name.lower() for hint in NAME_HINTS):
        return Suspicion.NONE
    words = [word.lower() for word in re.findall(_WORD, name)]
    while len(words) > 1 and words[-1] in _VARIANTS:
        words.pop()
    *before, last = words or [""]
    is_setting = is_setting or name.rpartition(".")[2].isupper()
    suspicion = _of_ending(before[-1] if before else "", last, is_setting)
    if suspicion is not None:
        return suspicion
    group = name.rpartition(".")[0].rpartition(".")[2]
    if is_setting and is_plural(group) and suspicion_of(group):  # as in api_keys.openai
        return Suspicion.FAIR
    pairs = zip(["", *before], before, strict=False)  # as in OPENAI_API_KEY_ALICE, or key_file
    return Suspicion(any(_of_ending(kind, word, False) for kind, word in pairs))


def _of_ending(kind: str, word: str, is_setting: bool) -> Suspicion | None:
    """For a name that ends in these two words. None if the last names no credential."""
    if word.endswith(_PASSWORDS) or word in ("passwords", "authorization"):
        return Suspicion.PASSWORD
    if word in ("pass", "pw", "pwd"):
        is_password = kind in _PASSWORD_OWNERS or (word != "pass" and not kind)
        return Suspicion.KEY if is_password or (is_setting and not kind) else Suspicion.SLIGHT
    if word in ("bearer", "jwt"):
        return Suspicion.KEY
    if word in _LOOSE_NAMES:
        return Suspicion.FAIR
    for noun in ("key", "token"):
        glued, found, plural = word.rpartition(noun)
        if not found or plural not in ("", "s"):
            continue
        if (glued or kind) in _CREDENTIAL_KINDS:
            return Suspicion.KEY
        if glued or plural or kind in _PUBLIC_KINDS:
            return Suspicion.NONE
        if kind in _OTHER_KINDS[noun]:
            return Suspicion.SLIGHT
        return Suspicion(Suspicion.SLIGHT + (noun == "token") + is_setting)
    return None


def is_plural(name: str) -> bool:
    return name.lower().endswith("s") and not name.lower().endswith("ss")


def is_switch(option: str) -> bool:
    """Whether the word after it is likely not its value, as after --use-auth-token."""
    return option.lstrip("-").replace("_", "-").partition("-")[0] in _SWITCHES


def is_credential(value: str, suspicion: Suspicion) -> bool:
    """Asterisks stand for what is masked already, or is filled in when the program runs."""
    value = value.strip()[:LONGEST_JUDGED]
    if not suspicion or value.lower() in _NO_VALUES or re.fullmatch(_REFERENCE, value):
        return False
    if not any(map(str.isalnum, value)):
        return suspicion == Suspicion.PASSWORD and len(value) > 3 and "**" not in value
    if suspicion == Suspicion.PASSWORD:
        return True
    if re.fullmatch(_SPECIAL_TOKEN, value):
        return False
    if looks_random(value):
        return True
    if re.fullmatch(_PATH, value):
        return False
    if suspicion == Suspicion.KEY or (" " not in value and re.search(_CALLED_A_SECRET, value)):
        return True
    is_plain = not value.isascii() or re.fullmatch(_PLAIN_WORDS, value)
    return suspicion == Suspicion.FAIR and len(value) >= _SHORTEST_GUESSED and not is_plain


def looks_random(value: str) -> bool:
    """As generated keys do, and names such as resnet101 or Wav2Vec2ForCTC do not."""
    if " " in value:
        return False
    for run in re.findall(r"[A-Za-z\d]{10,}", value):
        digits = sum(map(str.isdigit, run))
        if 3 <= digits < len(run) and (len(run) >= 16 or len(re.findall(r"\d+", run)) > 1):
            return True
        if len(run) >= 40 or (len(run) >= 20 and _has_random_case(run)):
            return True
    is_base64 = re.fullmatch(r"[\w+/-]{32,}=*", value) and _has_random_case(value)
    return bool(is_base64 or re.search(_UUID, value))


def _has_random_case(text: str) -> bool:
    capitals = sum(map(str.isupper, text))
    return 0.3 * len(text) < capitals < 3 * sum(map(str.islower, text))
