"""Teams, and their shares of anything that there is too little of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Team:
    """Whose request it is. On a server without teams, it has no name."""

    name: str = ""
    weight: float = field(default=1, compare=False)

    def __bool__(self) -> bool:
        return bool(self.name)


NO_TEAM = Team()


def share_of(team: Team, teams: Iterable[Team]) -> float:
    """Return its fraction of what it and `teams` divide."""
    return team.weight / sum(each.weight for each in {team, *teams})


def has_place(team: Team, taken: Mapping[Team, int], num_places: int) -> bool:
    """Say whether a queue takes another of a team's requests.

    A full queue still takes a team that has less than its share. That makes it longer for a while,
    but nobody who was let in is thrown out.
    """
    if sum(taken.values()) < num_places:
        return True
    return taken.get(team, 0) < num_places * share_of(team, filter(taken.get, taken))


def most_over_share(taken: Mapping[Team, int]) -> Team:
    return max(taken, key=lambda team: taken[team] / team.weight)
