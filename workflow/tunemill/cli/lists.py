"""Options that take several values in a row, which Typer's own do not."""

from typing import Any, ClassVar

from typer.core import TyperCommand


class ListOptionsCommand(TyperCommand):
    """Reads `--graphs 0 2` as `--graphs 0 --graphs 2`, for each option in `LISTS`."""

    LISTS: ClassVar[tuple[str, ...]]

    def is_value(self, option: str, word: str) -> bool:
        """Whether a word after the first is one more value, and not an argument."""
        return True

    def values(self, word: str) -> list[str]:
        return [word]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        option = None
        for word in args:
            if word in self.LISTS:
                option = word
                spread.append(word)
            elif option and spread[-1] == option:
                spread[-1:] = [f"{option}={value}" for value in self.values(word)]
            elif option and not word.startswith("-") and self.is_value(option, word):
                spread += [f"{option}={value}" for value in self.values(word)]
            else:
                option = None
                spread.append(word)
        return super().parse_args(ctx, spread)
