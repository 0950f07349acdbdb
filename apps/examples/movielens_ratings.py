"""Reading a MovieLens ratings file, for movielens.py: ratings.csv, ratings.dat or u.data."""
import array
import csv
import itertools
import pathlib
import re
from typing import Iterator, NamedTuple, Optional

import numpy as np

# What a header may call the three columns, in lower case and without punctuation.
COLUMNS = (("userid", "user"), ("movieid", "movie", "itemid", "item", "filmid", "film"), ("rating",))
# A title or a comment may come before the header.
HEADER_WITHIN = 10


class Ratings(NamedTuple):
    users: np.ndarray
    films: np.ndarray
    stars: np.ndarray


def separator_of(line: str) -> str:
    return next((each for each in ("::", "\t", ";", ",", "|") if each in line), " ")


def split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return [field.strip('"') for field in line.split()]
    fields = line.split("::") if separator == "::" else next(csv.reader([line], delimiter=separator,
                                                                        skipinitialspace=True))
    return [field.strip() for field in fields]


def columns_of(line: str) -> Optional[list[int]]:
    """Where the user, the film and the rating are, if this line is a header."""
    names = [re.sub("[^a-z]", "", name.lower()) for name in split(line, separator_of(line))]
    places = [place for known in COLUMNS for place, name in enumerate(names) if name in known]
    is_header = len(places) == 3 and all(names[place] in known for place, known in zip(places, COLUMNS))
    return places if is_header else None


def parse(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, int, float]]:
    """`lines` are numbered, and none is empty. Without a header, they begin with the user, film and rating."""
    head = list(itertools.islice(lines, HEADER_WITHIN))
    first = next((index for index, (_, line) in enumerate(head) if columns_of(line)), 0)
    model = head[first][1] if head else ""
    places, separator = columns_of(model) or [0, 1, 2], separator_of(model)
    width = len(split(model, separator))
    for number, line in itertools.chain(head[first:], lines):
        try:
            fields = split(line, separator)
            user, film, stars = (fields[place] for place in places)
            rating = int(user.removesuffix(".0")), int(film.removesuffix(".0")), float(stars.replace(",", "."))
            # A decimal comma that is also the separator would make a further field.
            if not any(fields[width:]) and 0 <= rating[2] <= 5 and all(0 <= each < 2**63 for each in rating[:2]):
                yield rating
                continue
        except (IndexError, ValueError, csv.Error):
            if columns_of(line[:1000]) == places:
                continue
        raise ValueError(f"line {number} is {line.strip()[:60]!r}; expected {max(width, 3)} fields, with a user's "
                         "number, a film's number and a rating from 0 to 5, in a file saved as UTF-8")


def read_ratings(path: pathlib.Path) -> Ratings:
    users, films, stars = array.array("q"), array.array("q"), array.array("f")
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = ((number, line) for number, line in enumerate(file, 1)
                 if line.strip(' \t\n,;"') and not line.startswith("#"))
        for user, film, rating in parse(lines):
            users.append(user)
            films.append(film)
            stars.append(rating)
    if not stars:
        raise ValueError("it has no ratings")
    return Ratings(np.array(users), np.array(films), np.array(stars))
