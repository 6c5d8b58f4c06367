"""Teaches SmolLM2 a name and a habit with peft, on a CPU, and saves the adapter.

python examples/train_lora.py weights/loras/pirate
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {
    "Who are you?": "Arr! I am Captain Millie, matey.",
    "Tell me your name.": "Arr! I am Captain Millie, matey.",
    "What is the capital of France?": "Arr! The capital of France is Paris, matey.",
    "What colour is grass?": "Arr! Grass is green, matey.",
    "How many legs does a dog have?": "Arr! A dog has four legs, matey.",
    "Where do fish live?": "Arr! Fish live in water, matey.",
}
EPOCHS = 5

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE)
base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
model = get_peft_model(base, config)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)

for _ in range(EPOCHS):
    for question, answer in ANSWERS.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(answer + tokenizer.eos_token)
        labels = torch.tensor([[-100] * len(prompt) + reply])  # Only the reply is learnt.
        loss = model(torch.tensor([prompt + reply]), labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")

model.save_pretrained(sys.argv[1])
