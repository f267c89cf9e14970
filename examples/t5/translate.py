"""Translate a few sentences with T5, and print a result table with fastseq's column names.

It needs transformers and sacrebleu. The reference translations are model-written.
"""

import argparse
import time

import sacrebleu
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

PAIRS = [
    ("The house is very old.", "Das Haus ist sehr alt."),
    ("We are waiting for the next train.", "Wir warten auf den nächsten Zug."),
    ("The weather is good today.", "Das Wetter ist heute gut."),
    ("She reads a book every week.", "Sie liest jede Woche ein Buch."),
    ("The children are playing in the garden.", "Die Kinder spielen im Garten."),
    ("I have a question about the report.", "Ich habe eine Frage zu dem Bericht."),
    ("The city has a large harbour.", "Die Stadt hat einen großen Hafen."),
    ("This problem is not easy to solve.", "Dieses Problem ist nicht leicht zu lösen."),
] * 2

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--model", default="google-t5/t5-small")
arguments = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForSeq2SeqLM.from_pretrained(arguments.model)

prompts = [f"translate English to German: {english}" for english, _ in PAIRS]
translations = []
started = time.perf_counter()
for first in range(0, len(prompts), arguments.batch):
    inputs = tokenizer(prompts[first : first + arguments.batch], padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=24)
    translations += tokenizer.batch_decode(tokens, skip_special_tokens=True)
throughput = len(prompts) / (time.perf_counter() - started)

bleu = sacrebleu.corpus_bleu(translations, [[german for _, german in PAIRS]]).score
print("Model", "BatchSize", "Samples", "Bleu", "Throughput(samples/s)", sep="\t")
print(arguments.model, arguments.batch, len(prompts), f"{bleu:.2f}", f"{throughput:.2f}", sep="\t")
