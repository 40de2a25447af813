import json
from pathlib import Path


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def reviews(count):
    return [{"title": f"Item {n % 7}", "review": f"number {n}" + "!" * (n % 23)} for n in range(count)]
