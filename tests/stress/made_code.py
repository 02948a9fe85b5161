"""Code that is made and dropped, so that its addresses are used again at once.

Its names, file and lines all follow from one number, and a caller that is never dropped tells that
number's remainder. So a frame that is named after an earlier owner of its address shows.
"""

KINDS = 96
CALLERS = 8
_LETTERS = "xé名𠀀"  # a string has 1, 2 or 4 bytes for each character

TEMPLATE = """\
def outer_{tag}(count):
    total = inner_{tag}(count) + sum(numbers_{tag}(count))
    if total < 0:
        total = -total  # never
    return total
def inner_{tag}(count):
    total = 0
    for n in range(count):
        if n < 0:
            total -= n  # never
        total += n * n % 7
    return total
def numbers_{tag}(count):
    for n in range(count):
        yield n % 3
"""

_permanent: dict = {}
for _remainder in range(CALLERS):
    _source = f"def caller_{_remainder}(function, count): return function(count)"
    exec(compile(_source, "<callers>", "exec"), _permanent)


def tag_of(number):
    return f"{_LETTERS[number % len(_LETTERS)]}_{number}"


def file_of(number):
    return f"<made {tag_of(number)}>"


def source_of(number):
    return "\n" * (20 * number) + TEMPLATE.format(tag=tag_of(number))


def run_and_drop(number, count):
    names: dict = {}
    exec(compile(source_of(number), file_of(number), "exec"), names)
    total = _permanent[f"caller_{number % CALLERS}"](names[f"outer_{tag_of(number)}"], count)
    names.clear()
    return total
