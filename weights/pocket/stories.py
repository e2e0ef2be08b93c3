"""Little stories, made by acting them out, so that the answer to every question about them is known."""

import zlib
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

GIRLS = ["Anna", "Mia", "Lily", "Sara", "Emma", "Zoe", "Nora", "Eva"]
BOYS = ["Tom", "Ben", "Max", "Sam", "Leo", "Jack", "Omar", "Dan"]
PLACES = ["garden", "kitchen", "park", "forest", "barn", "shop", "school", "cave", "attic", "yard", "castle", "field"]
THINGS = ["ball", "key", "book", "hat", "cup", "kite", "drum", "map", "coin", "doll", "lamp", "ring", "bell", "sock"]
CONTAINERS = ["box", "bag", "basket", "chest", "pot", "cart"]
COLORS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]
FEELINGS = ["happy", "sad", "tired", "angry", "proud", "cold", "calm", "sleepy"]
FOODS = ["apple", "pear", "plum", "nut", "cake", "egg"]
NUMBERS = ["no", "one", "two", "three", "four", "five", "six"]
OPENINGS = ["One day, ", "One morning, ", "Once upon a time, ", "", "", ""]
LINKS = ["Then ", "Later, ", "Soon ", "After that, ", "Next, ", *[""] * 9]
SCENERY = [
    "the sun was warm",
    "it began to rain",
    "a bird sang in a tree",
    "the wind blew",
    "a dog barked far away",
    "a cat sat on the wall",
]

# How often each event is tried when nothing decides what happens next.
EVENTS = {"move": 5, "find": 4, "give": 7, "put": 3, "take": 3, "feel": 1.5, "gather": 1.5, "gain_or_lose": 5}
# A drill has more people and things but few kinds of event, so that a guess at "the only place mentioned" fails.
DRILLS = [
    {"move": 1},
    {"move": 3, "feel": 2},
    {"find": 3, "give": 2},
    {"find": 2, "put": 4, "take": 1},
    {"find": 2, "give": 2, "move": 3},
    {"gather": 1, "gain_or_lose": 1},
    {"gather": 1, "gain_or_lose": 4},
]
# What happens, and to which of two people, when the model is the teller. Without a plot, always taking the likeliest
# token would tell the likeliest event over and over.
PLOTS = [
    "move 0, find 0, scenery 0, move 1, gather 1, gain_or_lose 1, give 0, feel 1, put 1, move 0, feel 0",
    "move 0, gather 0, move 1, find 1, put 1, scenery 0, gain_or_lose 0, take 0, feel 1, give 0, move 1",
    "find 0, move 0, feel 0, give 0, move 1, put 1, scenery 0, gather 0, gain_or_lose 0, take 0, feel 1",
]

KINDS = ("where person", "who has", "where thing", "color", "feeling", "how many", "not said")


class Question(NamedTuple):
    kind: str
    text: str
    answer: str


class Scene(NamedTuple):
    """One sentence, and what may be asked once it has been told."""

    sentence: str
    questions: list[Question]


@dataclass
class Thing:
    color: str | None
    holder: str | None
    container: str | None = None


def amount(count: int, food: str, more: str = "") -> str:
    return f"{NUMBERS[count]} {more}{food}{'' if count == 1 else 's'}"


class World:
    """Who is where and has what. An event changes it and returns the words that follow the actor's name,
    or None if the actor can't do that now."""

    def __init__(self, random: Random, plot: str | None, drill: bool) -> None:
        self.random = random
        self.plot = [step.split() for step in plot.split(",")] if plot else []
        self.cast = random.sample(GIRLS + BOYS, 2 if plot else 5 if drill else random.choice([2, 2, 3, 3, 4]))
        self.events = random.choice(DRILLS) if drill else EVENTS
        self.most_things, self.most_foods = (5, 4) if drill else (3, 2)
        self.places: dict[str, str] = {}
        self.feelings: dict[str, str] = {}
        self.things: dict[str, Thing] = {}
        self.foods: dict[str, tuple[str, int]] = {}  # person: (food, how many)
        self.last_actor: str | None = None

    def move(self, actor: str) -> str | None:
        verbs = ["went to", "went to", "walked to", "ran to", "went into", "came to"]
        if actor not in self.places:
            verbs += ["was in", "is in", "played in"]
        self.places[actor] = self.random.choice([place for place in PLACES if place != self.places.get(actor)])
        return f"{self.random.choice(verbs)} the {self.places[actor]}"

    def find(self, actor: str) -> str | None:
        if len(self.things) == self.most_things:
            return None
        name = self.random.choice([name for name in THINGS if name not in self.things])
        color = self.random.choice(COLORS) if self.random.random() < 0.65 else None
        self.things[name] = Thing(color, actor)
        verb = self.random.choice(["found", "found", "had", "has", "bought", "got", "picked up", "took"])
        return f"{verb} {self.random.choice(['a', 'a', 'the'])} {f'{color} ' if color else ''}{name}"

    def give(self, actor: str) -> str | None:
        if not (name := self.held_by(actor)):
            return None
        self.things[name].holder = friend = self.random.choice([person for person in self.cast if person != actor])
        return f"{self.random.choice(['gave', 'gave', 'handed', 'passed'])} the {name} to {friend}"

    def put(self, actor: str) -> str | None:
        if not (name := self.held_by(actor)):
            return None
        thing = self.things[name]
        thing.holder, thing.container = None, self.random.choice(CONTAINERS)
        return f"{self.random.choice(['put', 'hid', 'left'])} the {name} in the {thing.container}"

    def take(self, actor: str) -> str | None:
        stored = [name for name, thing in self.things.items() if thing.container]
        if not stored:
            return None
        name = self.random.choice(stored)
        thing = self.things[name]
        words = f"took the {name}" + self.random.choice(["", f" from the {thing.container}"])
        thing.holder, thing.container = actor, None
        return words

    def feel(self, actor: str) -> str | None:
        self.feelings[actor] = self.random.choice([word for word in FEELINGS if word != self.feelings.get(actor)])
        return f"{self.random.choice(['felt', 'felt', 'was', 'felt very', 'was very'])} {self.feelings[actor]}"

    def gather(self, actor: str) -> str | None:
        if actor in self.foods or len(self.foods) == self.most_foods:
            return None
        taken = [food for food, _ in self.foods.values()]
        food, count = self.random.choice([food for food in FOODS if food not in taken]), self.random.randint(1, 4)
        self.foods[actor] = food, count
        return f"{self.random.choice(['had', 'has', 'found', 'bought', 'got'])} {amount(count, food)}"

    def gain_or_lose(self, actor: str) -> str | None:
        if actor not in self.foods:
            return None
        food, count = self.foods[actor]
        change = self.random.choice([change for change in (-2, -1, 1, 2) if 0 <= count + change < len(NUMBERS)])
        self.foods[actor] = food, count + change
        if change < 0:
            return f"{self.random.choice(['ate', 'lost'])} {amount(-change, food)}"
        return f"{self.random.choice(['found', 'bought', 'got'])} {amount(change, food, 'more ')}"

    def held_by(self, person: str) -> str | None:
        held = [name for name, thing in self.things.items() if thing.holder == person]
        return self.random.choice(held) if held else None

    def next_event(self) -> tuple[str, str]:
        """An event and its actor."""
        if self.plot:
            event, role = self.plot.pop(0)
            return event, self.cast[int(role)]
        if self.last_actor and self.random.random() < 0.02:
            return "scenery", self.last_actor
        return self.random.choices(list(self.events), list(self.events.values()))[0], self.random.choice(self.cast)

    def next_clause(self) -> str:
        while True:
            event, actor = self.next_event()
            if event == "scenery":
                self.last_actor = None
                return self.random.choice(SCENERY)
            if words := getattr(self, event)(actor):
                pronoun = "she" if actor in GIRLS else "he"
                subject = pronoun if actor == self.last_actor and self.random.random() < 0.5 else actor
                # After "Tom gave the key to Ben", "he" could be either of them.
                self.last_actor = None if event == "give" else actor
                return f"{subject} {words}"

    def next_sentence(self, first: bool) -> str:
        sentence = f"{self.random.choice(OPENINGS if first else LINKS)}{self.next_clause()}."
        return sentence[0].upper() + sentence[1:]

    def questions(self) -> list[Question]:
        asked = []
        for person, place in self.places.items():
            asked.append(Question("where person", f"Where is {person}?", f"{person} is in the {place}."))
        for person, feeling in self.feelings.items():
            asked.append(Question("feeling", f"How does {person} feel?", f"{person} feels {feeling}."))
        for person, (food, count) in self.foods.items():
            text = f"How many {food}s does {person} have?"
            asked.append(Question("how many", text, f"{person} has {amount(count, food)}."))
        for name, thing in self.things.items():
            if thing.color:
                asked.append(Question("color", f"What color is the {name}?", f"The {name} is {thing.color}."))
            if thing.holder:
                asked.append(Question("who has", f"Who has the {name}?", f"{thing.holder} has the {name}."))
                # Naming the holder first lets the model find the place in two easy steps.
                place = self.places.get(thing.holder)
                where = f"with {thing.holder}" + (f" in the {place}" if place else "")
            else:
                where = f"in the {thing.container}"
            asked.append(Question("where thing", f"Where is the {name}?", f"The {name} is {where}."))
        if self.random.random() < 0.25:
            person = self.random.choice([person for person in GIRLS + BOYS if person not in self.places])
            name = self.random.choice([name for name in THINGS if name not in self.things])
            texts = [f"Where is {person}?", f"Where is the {name}?", f"Who has the {name}?"]
            asked.append(Question("not said", self.random.choice(texts), "The story does not say."))
        return asked


def is_held_out(sentences: list[str]) -> bool:
    """One opening in sixteen is kept for testing: training never sees a story that starts with those sentences."""
    return zlib.crc32(" ".join(sentences[:3]).encode()) % 16 == 0


def story(
    random: Random, sentences: int, *, held_out: bool = False, plot: str | None = None, drill: bool = False
) -> list[Scene]:
    """A story of at least three sentences, from the training side or from the held-out side."""
    while True:
        world = World(random, plot, drill)
        scenes = [Scene(world.next_sentence(first=index == 0), world.questions()) for index in range(3)]
        if is_held_out([scene.sentence for scene in scenes]) == held_out:
            return scenes + [Scene(world.next_sentence(first=False), world.questions()) for _ in range(sentences - 3)]
