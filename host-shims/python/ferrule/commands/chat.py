"""`ferrule chat`. Each turn is the request that `ferrule serve` would be sent, without the HTTP."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ferrule._errors import Error
from ferrule.commands import flags as common

if TYPE_CHECKING:
    from ferrule.server.jobs import Job
    from ferrule.server.served import ServedModel

_ADAPTER = "--adapter"  # a name that no built-in one has
_REQUEST_FLAGS = {
    "max_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "seed": int,
}


def _parser() -> argparse.ArgumentParser:
    parser = common.new_parser("chat", "Talk with a model. Each line of input is one message.")
    add = parser.add_argument
    add("--system", metavar="TEXT", help="The system message")
    for name, kind in _REQUEST_FLAGS.items():
        add("--" + name.replace("_", "-"), type=kind, metavar="N" if kind is int else "X")
    add("--adapter", metavar="DIR", help="A PEFT adapter to apply")
    add("--schema", metavar="JSON", help="A JSON schema that each reply follows")
    add("--chat-template-kwargs", metavar="JSON", help="The template's other variables")
    add("--json", action="store_true", help="Print each reply as a chat completion, on one line")
    return parser


def _request(flags: argparse.Namespace) -> dict[str, Any]:
    """All of a request but its messages."""
    from ferrule.server.fields import parse_json

    body = {name: getattr(flags, name) for name in _REQUEST_FLAGS} | {"stream": not flags.json}
    if (variables := flags.chat_template_kwargs) is not None:
        body["chat_template_kwargs"] = parse_json("--chat-template-kwargs", variables)
    if flags.schema is not None:
        named = {"schema": parse_json("--schema", flags.schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    return body


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - input() then edits lines
    common.notice("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D ends it")
    while True:
        try:
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:  # as in a shell, it drops only the line
            print()
        except EOFError:
            print()
            return


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode().removesuffix("\n").removesuffix("\r")
        except UnicodeDecodeError:
            raise Error(f"line {number} of the input is not UTF-8") from None


class _Conversation:
    def __init__(
        self, served: ServedModel, flags: argparse.Namespace, body: dict[str, Any]
    ) -> None:
        self._served = served
        self._body = body
        self._adapter = None if flags.adapter is None else _ADAPTER
        self._opening = (
            [] if flags.system is None else [{"role": "system", "content": flags.system}]
        )
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns = []

    def _job(self, question: dict[str, str]) -> Job:
        from ferrule.server.fields import Fields
        from ferrule.server.jobs import chat_job

        messages = [*self._opening, *self._turns, question]
        return chat_job(Fields("the request", self._body | {"messages": messages}))

    async def check(self) -> None:
        """So that a bad flag or template is told before anything is typed."""
        job = self._job({"role": "user", "content": "Hello"})
        async with self._served.generate(job, self._adapter):
            pass  # leaving cancels it

    async def answer(self, line: str) -> None:
        """A turn that fails is not kept. One that is cancelled is, as far as it got."""
        from ferrule.server.replies import Reply

        served, question = self._served, {"role": "user", "content": line}
        job = self._job(question)
        async with served.generate(job, self._adapter) as (prompts, generation):
            reply = Reply(job, served.name, served.vocabulary, prompts, generation)
            with contextlib.suppress(asyncio.CancelledError):
                if job.stream:
                    async for chunks in reply.chunks():
                        _write("".join(each["choices"][0]["delta"]["content"] for each in chunks))
                else:
                    await reply.until_finished()
            _write("\n" if job.stream else json.dumps(reply.whole()) + "\n")
            result = generation.choices[0].result
        self._turns += [question, {"role": "assistant", "content": result.text}]
        if result.finish_reason == "length" and job.stream:
            common.notice("the reply was cut short by --max-tokens or by the context")


def _write(text: str) -> None:
    print(common.printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _take_turn(loop: asyncio.AbstractEventLoop, conversation: _Conversation, line: str) -> bool:
    """False if Ctrl-C stopped it."""
    turn, interrupted = loop.create_task(conversation.answer(line)), asyncio.Event()

    def interrupt() -> None:
        interrupted.set()
        turn.cancel()

    loop.add_signal_handler(signal.SIGINT, interrupt)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(turn)
    finally:
        loop.remove_signal_handler(signal.SIGINT)
    return not interrupted.is_set()


def _converse(loop: asyncio.AbstractEventLoop, conversation: _Conversation) -> None:
    if not sys.stdin.isatty():
        for line in filter(str.strip, _piped_lines()):
            if not _take_turn(loop, conversation, line):
                raise KeyboardInterrupt
        return
    for line in filter(str.strip, _typed_lines()):
        if line.strip() == "/clear":
            conversation.clear()
            continue
        try:
            _take_turn(loop, conversation, line)
        except Error as error:
            common.notice(error)


def _chat(flags: argparse.Namespace) -> None:
    from ferrule.server.served import ServedModel

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly when the reader does
    body = _request(flags)
    adapters = {} if flags.adapter is None else {_ADAPTER: flags.adapter}
    served = ServedModel(flags.model, None, adapters, common.load_options(flags))
    with contextlib.closing(asyncio.new_event_loop()) as loop, contextlib.closing(served):
        conversation = _Conversation(served, flags, body)
        loop.run_until_complete(conversation.check())
        _converse(loop, conversation)


def main(words: Sequence[str] | None = None) -> None:
    common.run(_chat, _parser().parse_args(words))
