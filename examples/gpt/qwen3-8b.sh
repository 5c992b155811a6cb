#!/usr/bin/env bash
# Qwen3 8B's shape at a sequence length of 4096, on GPT 7B's schedule.
#
#   examples/gpt/qwen3-8b.sh O3 --data-path data/web_text_document --tokenizer-model tokenizer.json
exec "$(dirname "$0")/launch.sh" qwen3-8b "$@"
