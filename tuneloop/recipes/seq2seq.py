"""Text to text with an encoder-decoder: summaries, translations, rewrites."""

from tuneloop.recipes.base import TEXT_METRICS, Recipe


class Seq2Seq(Recipe):
    name = "seq2seq"
    roles = ("instruction", "input", "output")
    templates = ("plain",)
    metrics = ("rougeL", "loss", *TEXT_METRICS)
    learning_rate = 3e-4
    lora_learning_rate = 1e-3
    encoder_decoder = True


RECIPE = Seq2Seq()
