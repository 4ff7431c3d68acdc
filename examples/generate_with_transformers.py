"""Generates text with a Hugging Face model on our kernels: on a GPU, else under the emulator."""

import contextlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fa_kernels

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name one large animal that lives in the ocean."]
device = "cuda" if torch.cuda.is_available() else "cpu"

fa_kernels.register_transformers()
model = AutoModelForCausalLM.from_pretrained(
    MODEL, dtype=torch.bfloat16, attn_implementation="fa_kernels"
).to(device)

tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
inputs = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_tensors="pt"
).to(device)

with fa_kernels.emulate() if device == "cpu" else contextlib.nullcontext():
    tokens = model.generate(**inputs, max_new_tokens=16)

answers = tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
for question, answer in zip(QUESTIONS, answers, strict=True):
    print(f"{question}\n  {answer}")
