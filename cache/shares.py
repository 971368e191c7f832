"""Teams, and their shares of anything that there is too little of."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cache.hashing import BlockHash, count_held

_STRIDE = 16  # Looking at one block in so many is close enough.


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


def is_below_share(team: Team, taken: Mapping[Team, int], total: int) -> bool:
    """Say whether it has less than its share of `total`, among the teams that have taken any."""
    return bool(team) and taken.get(team, 0) < total * share_of(team, filter(taken.get, taken))


def most_over_share(taken: Mapping[Team, int]) -> Team:
    return max(taken, key=lambda team: taken[team] / team.weight)


class Footprint:
    """Counts the blocks of some chains, and those that they share only once."""

    def __init__(self, chains: Iterable[Sequence[BlockHash]] = ()) -> None:
        self._users: Counter[BlockHash] = Counter()
        self._num_after = 0  # the last of each chain's sampled blocks
        for chain in chains:
            self.add(chain)

    def __len__(self) -> int:
        return _STRIDE * len(self._users) + self._num_after

    def count_new(self, chain: Sequence[BlockHash]) -> int:
        return len(chain) - _STRIDE * count_held(chain, self._users, width=_STRIDE)

    def add(self, chain: Sequence[BlockHash]) -> None:
        self._users.update(chain[_STRIDE - 1 :: _STRIDE])
        self._num_after += len(chain) % _STRIDE

    def remove(self, chain: Sequence[BlockHash]) -> None:
        for block in chain[_STRIDE - 1 :: _STRIDE]:
            if others := self._users.pop(block) - 1:
                self._users[block] = others
        self._num_after -= len(chain) % _STRIDE
