"""Running a saved model forwards, and `fp8lm generate`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.flags import AMOUNT, FLAGS, SIZE, Command, Flag, help_text
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.config.values import Real, Text
from megatron.fp8lm.environment import world_size
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.inference.flags import LOAD, RUNNING_GROUPS, STOCK_GROUP, resolve_inference
from megatron.fp8lm.sft.flags import DATE
from megatron.fp8lm.sft.template_date import TemplateDate
from megatron.fp8lm.tokenizer import Tokenizer, build_tokenizer

_OWN = (
    LOAD,
    Flag("--prompt", Text("TEXT"), "to continue; without it the model starts a document"),
    Flag("--chat", None, "send the prompt as a user's message, through the model's chat template"),
    Flag("--system", Text("TEXT"), "a system message for --chat"),
    DATE,
    Flag("--max-new-tokens", SIZE, "(64)"),
    Flag("--temperature", AMOUNT, "0 always takes the likeliest token (0)"),
    Flag("--top-k", SIZE, "sample among this many tokens (all)"),
    Flag("--top-p", Real(1, with_zero=False, with_high=True), "sample among the likeliest that add up to this (1)"),
    Flag("--seed", FLAGS["--seed"].kind, "of the sampling (1234)"),
    Flag("--no-kv-cache", None, "read the whole context again for each token", sets=("kv_cache", False)),
)
GENERATE = Command(
    "generate", "Print what a model writes, alone or under torchrun.", (("text", _OWN), *RUNNING_GROUPS, STOCK_GROUP)
)


def main(argv: Sequence[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print(help_text(GENERATE))
        return
    args = Arguments(argv, GENERATE)
    args.refuse_without(args["temperature"], "a --temperature above 0", "top_k", "top_p", "seed")
    args.refuse_without(args["chat"], "--chat", "system", "chat_template_date")
    args.refuse_without(args["prompt"], "--prompt", "chat")
    config = resolve_inference(args, world_size())
    tokenizer = build_tokenizer(config.tokenizer)
    date = TemplateDate(config, args["chat_template_date"])
    _generate(args, config, tokenizer, *_prompt(args, tokenizer, date))


def _prompt(args: Arguments, tokenizer: Tokenizer, date: TemplateDate) -> tuple[list[int], set[int]]:
    """Its ids, and any token that ends an answer to it."""
    for key in ("prompt", "system"):
        if any("\ud800" <= character <= "\udfff" for character in args.get(key, "")):
            raise UserError(f"--{key} is not UTF-8 text")
    if not args["chat"]:
        return tokenizer.encode_prompt(args.get("prompt", "")), set()
    from megatron.fp8lm.sft.conversations import BadRecord, Conversation, Turn
    from megatron.fp8lm.sft.template import ChatTemplate

    if "chat_template" not in tokenizer.settings:
        raise UserError(f"--chat: the model in {args['load']} has no chat template; `fp8lm sft` gives it one")
    template = ChatTemplate(date.apply(tokenizer))
    turns = [Turn("system", args["system"])] if args["system"] else []
    try:
        return template.prompt(Conversation((*turns, Turn("user", args["prompt"])))), template.closing_tokens()
    except BadRecord as error:
        raise UserError(f"--chat: {error}") from None


def _generate(args: Arguments, config: RunConfig, tokenizer: Tokenizer, prompt: list[int], stops: set[int]) -> None:
    from megatron.fp8lm.mcore_compat import import_core

    if len(prompt) > config.model.seq_length:
        raise UserError(f"the prompt has {len(prompt):,} tokens, and --seq-length is {config.model.seq_length}")
    import_core()
    from megatron.fp8lm.inference.model import SavedModel, open_checkpoint
    from megatron.fp8lm.inference.sampling import NO_CACHE, Sampling, generate
    from megatron.fp8lm.parallel.topology import join

    with join(config) as topology:
        checkpoint, notices = open_checkpoint(config, tokenizer, topology)
        model = SavedModel(checkpoint, config, tokenizer, topology)
        sampling = Sampling(**args.values_for(Sampling))
        if sampling.kv_cache and not model.can_cache:
            notices.append(NO_CACHE)
        if topology.rank == 0:
            print(f"{checkpoint.directory}: {model.describe()}", *config.notices, *notices, sep="\n", file=sys.stderr)
            _show("" if args["chat"] else args.get("prompt", ""))
        for piece in generate(model, prompt, sampling, stops | tokenizer.stop_tokens()):
            if topology.rank == 0:
                _show(piece)
        if topology.rank == 0:
            print()


def _show(text: str) -> None:
    """A model can write a terminal's escape sequences, which must not act."""
    if sys.stdout.isatty():
        text = "".join("\ufffd" if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" else c for c in text)
    print(text, end="", flush=True)
