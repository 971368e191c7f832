"""Grows a tree of the likeliest continuations, and learns how likely they really are."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from deployments.engines.scheduling.speculation.suffixes import GAP, LONGEST_MATCH, Occurrence
from deployments.engines.scheduling.speculation.trees import path_to

_MEMORY = 0.99  # the weight that earlier trials of a match length keep at each new one


class Guess(NamedTuple):
    parent: int
    token: int
    length: int  # of the longest match that suggests it
    share: float  # of the matches that do


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)  # also those too unlikely to be drafted


class Drafter:
    def __init__(self) -> None:
        lengths = range(LONGEST_MATCH + 1)
        self._trials = [4.0 for _ in lengths]
        self._hits = [4.0 * length / (length + 4) for length in lengths]

    def draft(
        self, occurrences: list[Occurrence], min_chance: float, max_nodes: int, max_depth: int
    ) -> Draft:
        draft, order = Draft(), count()
        frontier: list[tuple[float, int, int, Guess, list[Occurrence]]] = []

        def branch(node: int, chance: float, depth: int, matches: list[Occurrence]) -> None:
            followers = defaultdict(list)
            for text, position, length in matches:
                if position < len(text) and text[position] != GAP:
                    followers[text[position]].append(Occurrence(text, position + 1, length + 1))
            weights = {token: sum(m.length**3 for m in group) for token, group in followers.items()}
            total = sum(weights.values())
            for token, group in followers.items():
                length = min(LONGEST_MATCH, max(match.length for match in group) - 1)
                draft.guesses.append(guess := Guess(node, token, length, weights[token] / total))
                likely = chance * guess.share * min(0.99, self._hits[length] / self._trials[length])
                if likely >= min_chance and depth < max_depth:
                    heapq.heappush(frontier, (-likely, next(order), depth + 1, guess, group))

        branch(0, 1.0, 0, occurrences)
        while frontier and len(draft.tokens) < max_nodes:
            minus_chance, _, depth, guess, group = heapq.heappop(frontier)
            draft.tokens.append(guess.token)
            draft.parents.append(guess.parent)
            branch(len(draft.tokens), -minus_chance, depth, group)
        return draft

    def learn(self, draft: Draft, leaf: int, emitted: Sequence[int]) -> None:
        """Score every guess whose parent was reached, so as to learn even while drafting none."""
        reached = dict(zip([0, *path_to(draft.parents, leaf)], emitted, strict=False))
        for parent, token, length, share in draft.guesses:
            if parent in reached:
                kept = _MEMORY**share
                self._trials[length] = self._trials[length] * kept + share
                self._hits[length] = self._hits[length] * kept + (token == reached[parent])
