from xml.etree import ElementTree

from jaxinfer.bench.speed import Speed
from scripts.race import best_of_llama_cpp
from scripts.racing.chart import draw


def test_llama_cpp_gets_its_best_setting_in_each_category():
    rates = {"llama.cpp, plain": (11, 9), "llama.cpp, n-gram": (10, 30), "jaxinfer, auto": (99, 99)}
    results = {name: {"chat": Speed(1, chat, 1), "edit": Speed(1, edit, 1)} for name, (chat, edit) in rates.items()}
    assert {key: speed.tokens_per_s for key, speed in best_of_llama_cpp(results).items()} == {"chat": 11, "edit": 30}


def test_the_chart_names_every_runner_and_rate(tmp_path):
    rates = {f"runner {n}": {"chat": 11.2 + n, "all": 21 + n} for n in range(4)}
    draw({"A race": rates, "Another": rates}, tmp_path / "chart.svg")
    words = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"A race", "Another", "chat", "runner 0", "runner 3", "11.2", "24.0"} <= words
