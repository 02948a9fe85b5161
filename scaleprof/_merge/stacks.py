"""One table of frames and stacks for all parts."""

from scaleprof._model import Frame, Profile, Stack


class StackPool:
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.stacks: list[Stack] = []
        self._frame_indexes: dict[tuple[str, int, str, bool], int] = {}
        self._stack_indexes: dict[tuple[int, int | None], int] = {}

    def take(self, profile: Profile) -> None:
        """Moves the profile's frames and stacks here, and points its costs at them."""
        frames = []
        for frame in profile.frames:
            key = frame.file, frame.line, frame.function, frame.is_user_code
            frames.append(self._frame_indexes.setdefault(key, len(self.frames)))
            if frames[-1] == len(self.frames):
                self.frames.append(frame)
        stacks: list[int] = []
        for stack in profile.stacks:
            link = frames[stack.frame], None if stack.caller is None else stacks[stack.caller]
            index = self._stack_indexes.get(link)
            if index is None:
                index = self._stack_indexes[link] = len(self.stacks)
                stack.frame, stack.caller = link
                self.stacks.append(stack)
            stacks.append(index)
        for cost in profile.stack_costs:
            cost.stack = stacks[cost.stack]
        profile.frames, profile.stacks = [], []
