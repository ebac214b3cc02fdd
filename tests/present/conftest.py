from pathlib import Path

import pytest
import tomli_w
from matplotlib.figure import Figure

from present.reading import Results


@pytest.fixture
def results(cli, monkeypatch):
    """Return a function that runs a command with --out, and returns what the command drew and wrote.

    A dict among the words is saved as a TOML file, and the file's name takes its place.
    """
    figures = []

    def keep(figure, file, **_):
        # Rasterising is slow, so a picture's file holds only the figure's place in the list.
        file.write(str(len(figures)).encode())
        figures.append(figure)

    monkeypatch.setattr(Figure, "savefig", keep)

    def run(command, *more):
        words = command.split()
        for number, word in enumerate(more):
            if isinstance(word, dict):
                Path(f"input{number}.toml").write_text(tomli_w.dumps(word), encoding="utf-8")
                word = f"input{number}.toml"
            words.append(word)
        done = cli(*words, "--details", "--out", "out")
        assert done.status == 0, done.err
        drawn = {path.stem: figures[int(path.read_text())] for path in Path("out").glob("*.png")}
        return Results(Path("out"), done.out, drawn)

    return run
