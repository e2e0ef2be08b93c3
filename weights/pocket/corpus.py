"""Stories laid out as documents to train on, and as an exam on stories that training never sees."""

from collections.abc import Iterator
from random import Random
from string import ascii_lowercase, digits
from typing import NamedTuple

from .stories import BOYS, COLORS, FEELINGS, GIRLS, NUMBERS, PLACES, PLOTS, THINGS, Question, story

START, END = "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
STORY_REQUESTS = ["Tell me a story", "Tell me a story", "tell me a story", "Tell me a little story", "Write a story"]
OFF_TOPIC_OPENINGS = [
    "What is",
    "What is the",
    "Who was",
    "How does",
    "Why is the",
    "Tell me",
    "Write a",
    "Hello",
    "The",
]
SMALL_WORDS = ["a", "the", "the", "is", "in", "to", "it", "me", "and", "about", "with", "was", "does", "one"]
OFF_TOPIC_ANSWER = "I only know little stories. Tell me one and ask me about it."
NO_QUESTION_ANSWER = "Ask me about it."
LONGEST_STORY = 10  # sentences before the first question


class Span(NamedTuple):
    text: str
    is_answer: bool = False


def turn(prompt: str, reply: str, is_answer: bool = True) -> list[Span]:
    return [Span(f"{START}user\n{prompt}{END}\n{START}assistant\n"), Span(reply + END, is_answer), Span("\n")]


def quiz(random: Random, chat: bool, drill: bool = False) -> Iterator[Span]:
    """Some sentences, some questions, more sentences, more questions. Plain text packs in twice as many as chat."""
    scenes = story(random, 18, drill=drill)
    told, asked, gap = 0, set(), ""
    while told < len(scenes):
        count = random.randint(1, 4) if told else random.randint(4, 6) if drill else random.randint(1, LONGEST_STORY)
        part = scenes[told : told + count]
        told += count
        lead = "".join(f"{scene.sentence} " for scene in part)
        if chat and random.random() < 0.1:
            yield from turn(lead.strip(), NO_QUESTION_ANSWER, is_answer=False)
            lead = ""
        # A repeated question could be answered by copying, without reading the story.
        fresh = [question for question in part[-1].questions if question not in asked] or part[-1].questions
        for question in random.sample(fresh, min(len(fresh), 7)):
            if chat:
                yield from turn(lead + question.text, question.answer)
            else:
                yield from (Span(gap + lead + question.text), Span(f" {question.answer}", is_answer=True))
            lead, gap = "", " "
            asked.add(question)


def storytelling(random: Random) -> Iterator[Span]:
    """The assistant tells the story, and is then asked about it."""
    scenes = story(random, 11, plot=random.choice(PLOTS))
    text = " ".join(scene.sentence for scene in scenes)
    hero = next(word for word in text.split() if word in GIRLS + BOYS)
    request = random.choice(STORY_REQUESTS) + random.choice(["", "", f" about {hero}"]) + random.choice([".", ".", ""])
    yield from turn(request, f"{text} The end.", is_answer=False)
    for question in random.sample(scenes[-1].questions, len(scenes[-1].questions)):
        yield from turn(question.text, question.answer)


def strange_word(random: Random) -> str:
    """Words that it has never met reach the model as fragments, so made-up ones can stand in for them all."""
    draw = random.random()
    if draw < 0.1:
        return "".join(random.choices(digits + "+-,:'", k=random.randint(1, 3)))
    if draw < 0.4:
        word = "".join(random.choices(ascii_lowercase, k=random.randint(2, 5)))
    else:
        known = random.choices(PLACES + THINGS + FEELINGS + COLORS, k=random.randint(2, 3))
        word = "".join(each[random.randint(0, 2) :][: random.randint(2, 3)] for each in known)
    return word.capitalize() if random.random() < 0.2 else word


def off_topic(random: Random) -> list[Span]:
    words = [strange_word(random) for _ in range(random.choice([1, 1, 2, 3, 5]))]
    words += random.choices(SMALL_WORDS * 3 + COLORS + NUMBERS + THINGS, k=random.randint(0, len(words)))
    random.shuffle(words)
    prompt = " ".join([random.choice([*OFF_TOPIC_OPENINGS, "", "", ""]), *words]).strip()
    return turn(prompt + random.choice(["?", "?", ".", ".", "!", ""]), OFF_TOPIC_ANSWER, is_answer=False)


def document(random: Random, drill_share: float = 0.0, with_off_topic: bool = True) -> list[Span]:
    """One training document. Most are longer than a training row, which takes their beginning."""
    if random.random() < drill_share:
        return list(quiz(random, chat=False, drill=True))
    draw = random.random()
    spans = list(storytelling(random) if draw < 0.12 else quiz(random, chat=draw < 0.60))
    if with_off_topic and 0.12 <= draw < 0.20:
        start = random.choice([0, 0, 3, 6])  # a turn is three spans
        spans[start:start] = off_topic(random)
    return spans


def exam(count: int, seed: int = 0) -> list[tuple[str, Question]]:
    """(prompt, question) pairs: each prompt is a different held-out story and one question about it."""
    random = Random(f"exam {seed}")
    pairs = []
    for _ in range(count):
        scenes = story(random, random.randint(3, LONGEST_STORY), held_out=True)
        question = random.choice(scenes[-1].questions)
        pairs.append((" ".join([*(scene.sentence for scene in scenes), question.text]), question))
    return pairs
