from xml.etree import ElementTree

from scripts.racing.chart import draw
from scripts.racing.llama_cpp import as_arguments
from scripts.racing.table import markdown_table


def test_jaxinfer_s_default_is_compared_with_the_fastest_peer_and_setting_of_each_column():
    rates = {
        "jaxinfer, auto": {"chat": 33, "edit": 60, "prefill": 90},
        "jaxinfer, lookup": {"chat": 99, "edit": 99},
        "llama.cpp, plain": {"chat": 11, "edit": 9, "prefill": 10},
        "llama.cpp, n-gram": {"chat": 10, "edit": 30},
        "OpenVINO GenAI, plain": {"chat": 5, "edit": 5, "prefill": 60},
    }
    *_, n_gram, _, ratios = markdown_table(rates).splitlines()
    assert n_gram == "| llama.cpp, n-gram | 10.0 | 30.0 |  |"
    assert ratios.endswith("| 3.00 | 2.00 | 1.50 |")


def test_a_peer_s_flags_may_repeat_or_take_no_value():
    assert list(as_arguments({"-a": 0, "-b": ["x", "y"], "-c": None})) == ["-a", "0", "-b", "x", "-b", "y", "-c"]


def test_the_chart_names_every_runner_and_rate(tmp_path):
    rates = {f"runner {n}": {"chat": 11.2 + n, "all": 21 + n} for n in range(4)}
    draw({"A race": rates, "Another": rates}, tmp_path / "chart.svg")
    words = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"A race", "Another", "chat", "runner 0", "runner 3", "11.2", "24.0"} <= words
