import json

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tuneloop.cli import main
from tuneloop.evaluation.metrics.rouge import KINDS, rouge
from tuneloop.evaluation.metrics.rouge_metric import Rouge

WORDS = st.sampled_from(["running", "Runs", "the", "cats", "cat's", "3.5", "a_b", "x-ray", "(was)", ",", "\n"])
ASCII = st.lists(WORDS, max_size=12).map(" ".join)


@given(ASCII, ASCII)
def test_rouge_equals_rouge_score_on_ascii(prediction, reference):
    expected = RougeScorer(KINDS, use_stemmer=True).score(reference, prediction)
    assert [rouge(kind, prediction, [reference]) for kind in KINDS] == [100 * expected[kind].fmeasure for kind in KINDS]


@pytest.mark.parametrize(
    "text", ["今天天气很好。", "Сегодня хорошая погода", "आज मौसम अच्छा है", "วันนี้อากาศดี", "الطقس جميل اليوم"]
)
def test_rouge_reads_other_scripts(text):
    assert [rouge(kind, text, [text]) for kind in KINDS] == [100] * 4
    assert 0 < rouge("rougeL", text[: len(text) // 2 + 1], [text]) < 100


def test_lsum_splits_sentences():
    one, other = "Dr. Cat sat down. Dogs bark!", "Dogs bark! Dr. Cat sat down."
    assert rouge("rougeL", one, [other]) < rouge("rougeLsum", one, [other]) == 100


def test_the_metric_is_the_plain_mean_of_the_best_references():
    scores = Rouge().compute(predictions=["a b", "c d", ""], references=[["z", "a b"], ["c x"], ["e"]])
    assert scores["rouge1"] == pytest.approx(50)


def score(tmp_path, predictions, references):
    for name, text in (("p", predictions), ("r", references)):
        (tmp_path / name).write_bytes(text.encode())
    return CliRunner().invoke(main, ["score", str(tmp_path / "p"), str(tmp_path / "r"), "--json"])


def test_score_keeps_empty_answers_and_splits_only_at_line_ends(tmp_path):
    result = score(tmp_path, "\ufeffa\u2028b\r\n\r\n", "a b\nc\n\n\n")
    assert json.loads(result.stdout) == dict.fromkeys(KINDS, 50)


def test_score_refuses_files_of_different_lengths(tmp_path):
    result = score(tmp_path, "a\n", "a\nb\n")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "has 1 lines" in result.stderr


def test_evaluation_scores_the_exported_model(lab):
    lab.until("evaluate", "evaluate.limit=5", "model.lora.r=4")
    rows, folder = lab.lines("predictions.jsonl"), lab.artifacts / "model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert [row["inputs"] for row in rows] == [row["inputs"] for row in lab.lines("data/test.jsonl")[:5]]
    total = count = 0
    for row in rows:
        prompt = tokenizer(row["inputs"]["input"] + "\n").input_ids
        response = tokenizer(row["references"][0] + "</s>", add_special_tokens=False).input_ids
        loss = model(torch.tensor([prompt + response]), labels=torch.tensor([[-100] * len(prompt) + response])).loss
        total, count = total + loss.item() * len(response), count + len(response)
        generated = model.generate(torch.tensor([prompt]), max_new_tokens=4)[0, len(prompt) :]
        assert row["prediction"] == tokenizer.decode(generated, skip_special_tokens=True)
    assert json.loads((lab.artifacts / "metrics.json").read_text())["loss"] == pytest.approx(total / count, rel=1e-5)
