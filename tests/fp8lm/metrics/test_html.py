import base64
import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics.html import chart, health_map, main
from megatron.fp8lm.metrics.html.runs import Run, batches_differ, training_gap
from megatron.fp8lm.metrics.metrics_reader import read_metrics

FC2 = "decoder.layers.{}.mlp.linear_fc2"


def steps(count=100, every=10, batch=8, loss=lambda samples: 2.0, **more):
    return [
        {
            "iteration": iteration,
            "consumed_samples": batch * iteration,
            "lm_loss": sum(loss(batch * i) for i in range(iteration - every + 1, iteration + 1)) / every,
            **more,
        }
        for iteration in range(every, count + 1, every)
    ]


def health(layers, bad_layer=None):
    figures = [{"snr_db": 3 if n == bad_layer else 31, "underflow": 0, "saturation": 0} for n in range(layers)]
    return {"layers": {FC2.format(n): {"input": figures[n]} for n in range(layers)}, "links": {}}


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


class Page(HTMLParser):
    def __init__(self, *words, output):
        super().__init__()
        main([*map(str, words), "--output", str(output)])
        self.source, self.tags, self.texts = output.read_text(), [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture
def page(tmp_path):
    return lambda *words: Page(*words, output=tmp_path / "report.html")


def test_the_headline_compares_each_run_with_the_baseline(tmp_path, page):
    def records(loss, rate, sent):
        traffic = {"wire_bytes": sent, "wire_bytes_by_link": {"gradients": sent, "tensor": 0}}
        logged = steps(loss=lambda _: loss, tokens_per_s=rate, peak_memory_bytes=sent << 20, **traffic)
        return [*logged, {"iteration": 100, "valid_loss": loss + 2}]

    write(tmp_path / "lr=1/bf16/metrics.jsonl", records(2.0, 1000, 4096))
    fp8 = write(tmp_path / "fp8.jsonl", records(2.02, 1500, 1024))
    texts = page(fp8, tmp_path / "lr=1/bf16", "--baseline", "bf16").texts
    assert {"fp8", "bf16", "+1.00%", "+0.50%", "1,500", "1.50×", "1 GiB", "0.25×", "4 KiB", "Gradients"} <= set(texts)
    assert "Tensor" not in texts


@pytest.mark.parametrize(("every", "batch"), [(1, 8), (25, 8), (7, 8), (10, 16)])
def test_gaps_are_over_the_same_data_whatever_the_log_interval_or_batch(tmp_path, every, batch):
    def records(factor, every, batch):
        return steps(8000 // batch, every, batch, lambda samples: factor * (5 - (samples - batch / 2) / 4000))

    paths = write(tmp_path / "a", records(1.02, every, batch)), write(tmp_path / "b", records(1, 10, 8))
    both = [read_metrics(path) for path in paths]
    assert batches_differ(both) == (batch != 8)
    x, gap = training_gap(*(Run("", tmp_path, metrics, batch != 8) for metrics in both))
    assert len(x) >= 40
    assert gap == pytest.approx(2, abs=0.08)


def test_names_and_whatever_a_file_holds_stay_text(tmp_path, page):
    name = "</script><img src=x onerror='a()'>\"&amp;{{ 7 * 7 }}"
    figures = {"input": {"snr_db": 3}}
    fault = {"at": 3, "tensor": name, "ranks": [name], "host": name}
    odd = steps(wire_bytes_by_link={name: 5}, health={"layers": {name: figures}}, non_finite=[fault])
    plain = steps(wire_bytes_by_link={"a": 5}, health={"layers": {"a": figures}}, non_finite=[{"at": 3}])
    found = page(f"{name}={write(tmp_path / 'odd', odd)}", "--title", name)
    expected = page(write(tmp_path / "plain", plain))
    assert [(tag, list(keys)) for tag, keys in found.tags] == [(tag, list(keys)) for tag, keys in expected.tags]
    assert found.texts.count(name) > 5


def test_the_page_loads_nothing_and_the_command_needs_no_torch(tmp_path):
    path = write(tmp_path / "run.jsonl", steps(health=health(2)))
    code = "import sys; from megatron.fp8lm.metrics.html import main; main(sys.argv[1:])"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, path, "-o", tmp_path / "page.html"], check=True)
    source = (tmp_path / "page.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+)', source)) == {"data"}
    assert not re.search(r"https?:|url\(|@import", source)


def test_a_long_run_makes_a_small_page_that_keeps_its_one_bad_step(tmp_path, page):
    records = steps(20_000, 1)
    for record in records[99::100]:
        record["health"] = health(96, bad_layer=40 if record["iteration"] == 12_300 else None)
    found = page(write(tmp_path / "long", records))
    assert len(found.source) < 100_000
    image = next(attributes for tag, attributes in found.tags if tag == "img")
    cells = np.frombuffer(base64.b64decode(image["data-cells"]), np.uint8).reshape(96, -1)
    assert np.argwhere(cells != health_map.level("snr_db", np.array(31.0))).tolist() == [[40, 30]]
    assert {"⚠ 3.0 dB", "layer 40 fc2 at 12,300"} <= set(found.texts)


def test_thinning_keeps_a_spike_and_a_fault_and_a_diverged_run_flattens_no_other():
    x = np.arange(1.0, 10_001)
    falling = np.linspace(4, 2, len(x))
    troubled = falling.copy()
    troubled[[7000, 8000]] = 1e9, np.nan
    drawn = chart.draw("", "", {0: (x, falling), 1: (x, troubled), 2: (x, np.full(len(x), 1e30))}, x[-1])
    sound, spiked, _ = drawn.lines
    assert drawn.is_cut
    assert float(drawn.y_ticks[-1][1]) < 12
    heights = [min(map(float, re.findall(r" ([\d.]+)", line.band))) for line in (sound, spiked)]
    assert heights[0] > 100 and heights[1] < 25
    assert (len(sound.faults), len(spiked.faults)) == (0, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "records",
    [
        steps(10),
        [{"iteration": 0, "valid_loss": 3.0}],
        [{"iteration": 0, "lm_loss": 0, "tokens_per_s": 0, "health": {}}],
        [{"iteration": n, "lm_loss": None, "grad_norm": None, "peak_memory_bytes": None} for n in (5, 6)],
        [{"iteration": 500 + n, "lm_loss": loss, "grad_norm": loss} for n, loss in enumerate([1e-320, 1e308, 10**400])],
    ],
)
def test_the_oddest_runs_still_make_a_page(tmp_path, page, records):
    odd, usual = write(tmp_path / "odd", records), write(tmp_path / "usual", steps())
    for words in ([odd], [odd, usual], [usual, odd]):
        assert not re.search(r"\b(nan|inf)\b", page(*words).source)


def test_a_resumed_and_cut_off_run_is_told_as_such(tmp_path, page, capsys):
    path = write(tmp_path / "run", steps(50) + steps(100)[3:])
    path.write_text(path.read_text()[:-9])
    assert "90" in page(path).texts
    assert re.search(r"run: went back to iteration 40.*\nrun: passed over line 12", capsys.readouterr().out)


def test_runs_of_one_name_are_told_apart_by_their_folders(tmp_path, page):
    paths = [write(tmp_path / name / "seed1/metrics.jsonl", steps()) for name in "ab"]
    assert {"a/seed1", "b/seed1"} <= set(page(*paths).texts)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "RUN"),
        ("absent", "absent does not exist"),
        (".", "metrics.jsonl cannot be read"),
        ("run run", "two runs are named run"),
        ("run --baseline other", "choose from run"),
        ("run -o run", "would overwrite"),
        ("run -o run/page.html", "cannot be written"),
        ("run " * 25, "the most is 24"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, words, expected):
    monkeypatch.chdir(write(tmp_path / "run", steps()).parent)
    with pytest.raises(UserError, match=expected):
        main(words.split())
