#!/usr/bin/env bash
# Mixtral 8x7B's shape at a sequence length of 4096, on GPT 7B's schedule. Eight ranks share each layer's experts.
#
#   examples/gpt/mixtral-8x7b.sh O4 --data-path data/web_text_document --tokenizer-model tokenizer.model
exec "$(dirname "$0")/launch.sh" mixtral-8x7b "$@"
