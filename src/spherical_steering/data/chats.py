"""Prompts and answers in a row's cells, written as text or as chat messages."""

from typing import Any

from spherical_steering.data.examples import Message, Prompt, as_messages
from spherical_steering.errors import SteeringError, listing

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ASSISTANT_TURN = "\nAssistant:"


def read_prompt(cell: Any, where: str) -> Prompt:
    """Text as typed, or messages with `role` and `content`."""
    if isinstance(cell, str):
        return cell
    return [_message(item, where) for item in _as_list(cell)]


def read_answers(cell: Any, where: str) -> list[tuple[list[Message], Any]]:
    """Each answer in a cell, with the messages that lead up to it there."""
    items = _as_list(cell)
    if items and all(isinstance(item, dict) for item in items):
        *lead, last = messages = [_message(item, where) for item in items]
        if last["role"] != "assistant":
            raise SteeringError(
                f"{where}: an answer ends with a message from {last['role']!r:.40}. "
                "End it with the assistant's."
            )
        if all(message["role"] == "assistant" for message in lead):
            return [([], message["content"]) for message in messages]
        return [(lead, last["content"])]
    answers = []
    for item in items:
        answers += read_answers(item, where) if isinstance(item, dict | list) else [([], item)]
    return answers


def merge_prompt(prompt: Prompt, leads: list[list[Message]], where: str) -> Prompt:
    """One prompt from the prompt column and the messages that lead up to each answer."""
    lead = leads[0] if leads else []
    if any(other != lead for other in leads):
        raise SteeringError(
            f"{where}: the conversations differ before their last message. "
            "Give all answers in a row the same prompt."
        )
    if not lead:
        return prompt
    if prompt and lead[0]["role"] == "assistant":
        return [*_turns(prompt), *lead]
    said = {message["content"].strip() for message in lead}
    if any(message["content"].strip() not in said for message in _turns(prompt)):
        raise SteeringError(
            f"{where}: the prompt differs from the one inside the answers. Make them agree, "
            'or set the prompt column option to "" to use the one inside.'
        )
    return lead


def with_system(system: str, prompt: Prompt) -> Prompt:
    """The prompt as messages that start with the system message."""
    first, messages = {"role": "system", "content": system}, _turns(prompt)
    return messages if messages[:1] == [first] else [first, *messages]


def shared_transcript(answers: list[Any]) -> str:
    """What "Human: ... Assistant: ..." transcripts share, through the last "Assistant:"."""
    if len(answers) < 2 or not all(isinstance(answer, str) for answer in answers):
        return ""
    first, last = min(answers), max(answers)  # What these two share, all share.
    differences = (at for at, char in enumerate(first) if char != last[at])
    earlier, turn, _ = first[: next(differences, None)].rpartition(_ASSISTANT_TURN)
    return earlier + turn


def _as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _turns(prompt: Prompt) -> list[Message]:
    return list(as_messages(prompt)) if prompt else []


def _message(item: Any, where: str) -> Message:
    if isinstance(item, dict):
        role = item.get("role", item.get("from"))
        content = _joined_parts(item.get("content", item.get("value")))
        if isinstance(role, str) and isinstance(content, str):
            return {"role": _role(role, where), "content": content}
    raise SteeringError(
        f"{where}: {item!r:.80} is neither text nor a chat message. Quote it, or give it a "
        "'role' and a text 'content'."
    )


def _role(typed: str, where: str) -> str:
    """Chat templates skip or garble a message whose role they do not know."""
    role = typed.strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        raise SteeringError(f"{where} has the role {typed!r:.40}. Use one of {listing(_ROLES)}.")
    return role


def _joined_parts(content: Any) -> Any:
    """Content can be a list of parts, such as [{"type": "text", "text": "Hi"}]."""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    return content
