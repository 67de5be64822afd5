"""Edits articles through the example's own model: FIRST_ROUND ROUNDS. Prints each committed event's id.

A round gives each of 100 articles one more revision. Each commit follows edits that were rolled back,
as a transaction or as a savepoint.
"""

import sys

from sqlalchemy import select
from sqlalchemy.orm import Session

from examples.publishing.editorial import Article, engine


def edit(session, names, title):
    found = {one.id: one for one in session.scalars(select(Article).where(Article.id.in_(names)))}
    ids = []
    for name in names:
        article = found.get(name) or Article(id=name, revision=0)
        ids.append(article.withdraw() if article.revision % 5 == 3 else article.publish(title, f"/{name}"))
        session.add(article)
    session.flush()
    return ids


def main(first, rounds):
    for turn in range(first, first + rounds):
        for part in range(4):
            names = [f"article-{number}" for number in range(part, 100, 4)]
            with Session(engine) as session:
                doomed = session.begin_nested() if turn % 2 else session.begin()
                edit(session, names[turn % 20 :][:5], "rolled back")
                doomed.rollback()
                ids = edit(session, names, f"round {turn}")
                session.commit()
            print(*ids)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
