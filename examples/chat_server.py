"""A chat server that knows nothing of gpuemu.

pip install '.[torch]' transformers fastapi uvicorn
GPUEMU_WATCH=auto uvicorn examples.chat_server:app --workers 2 --timeout-worker-healthcheck 120
curl --json '{"message": "Name a planet."}' http://127.0.0.1:8000/chat
"""

import os
import threading

import torch
import transformers
from fastapi import FastAPI
from pydantic import BaseModel, Field

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).eval()
model.forward = torch.compile(model.forward, dynamic=True)
one_at_a_time = threading.Lock()
app = FastAPI()


class Question(BaseModel):
    message: str = Field(max_length=2000)
    tokens: int = Field(12, ge=1, le=256)


@app.post("/chat")
def chat(question: Question) -> dict[str, object]:
    turns = [{"role": "user", "content": question.message}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    with one_at_a_time:
        made = model.generate(**prompt, max_new_tokens=question.tokens, do_sample=False)
    reply = tokenizer.decode(made[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    return {"reply": reply, "worker": os.getpid()}
