"""The stacks that the page needs: those with a cost or a moment, and their callers."""

from scaleprof._landmarks import starts_a_process
from scaleprof._model import Profile


class PageStacks:
    """Numbered afresh. A forked process's stacks lose the frames left over from its parent."""

    def __init__(self, profile: Profile) -> None:
        is_start = [starts_a_process(each.file, each.function) for each in profile.frames]
        callers = [None if is_start[each.frame] else each.caller for each in profile.stacks]
        needed = {each.stack for each in profile.stack_costs}
        needed.update(each.stack for each in profile.moments)
        for index in reversed(range(len(callers))):  # a caller comes before its callees
            if index in needed and (caller := callers[index]) is not None:
                needed.add(caller)
        kept = sorted(needed)
        frame_numbers: dict[int, int] = {}
        self.number = {old: new for new, old in enumerate(kept)}
        self.frame_of = [
            frame_numbers.setdefault(profile.stacks[index].frame, len(frame_numbers))
            for index in kept
        ]
        self.caller_of = [
            -1 if (caller := callers[index]) is None else self.number[caller] for index in kept
        ]
        self.frames = [profile.frames[index] for index in frame_numbers]
