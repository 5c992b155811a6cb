#!/usr/bin/env bash
# Qwen3-30B-A3B's shape at a sequence length of 4096, on GPT 7B's schedule. Eight ranks share each layer's experts.
#
#   examples/gpt/qwen3-30b-a3b.sh O4 --data-path data/web_text_document --tokenizer-model tokenizer.json
exec "$(dirname "$0")/launch.sh" qwen3-30b-a3b "$@"
