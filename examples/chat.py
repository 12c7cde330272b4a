"""Chats with a small pretrained model. Each line that you type is one message, and an empty line ends the chat.

    python examples/chat.py [--model NAME] [--max-new-tokens N]

It needs `transformers`, and downloads the model. It runs on an Intel or NVIDIA GPU, or else on the CPU device.
"""

import argparse
import sys

import torch
import transformers

import xpu_core_kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=200, help="the longest answer")
    arguments = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    report = xpu_core_kernels.patch(model)  # This is the only line that differs from plain Transformers.

    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    messages = []
    while print("> ", end="", flush=True) or (message := sys.stdin.readline().strip()):
        messages.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
        tokens = model.generate(**inputs, max_new_tokens=arguments.max_new_tokens, streamer=streamer)
        answer = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    print(f"\n{report}")


if __name__ == "__main__":
    main()
