"""A narrow task with checkable answers: to route invented support tickets, in JSON."""

import json
import random

from benchmarks.airline import Json

SYSTEM = "Route the customer's ticket. Answer in JSON."
PRODUCTS = "kettle blender lamp printer router camera toaster monitor keyboard heater".split()  # noqa: SIM905
CITIES = "Lisbon Oslo Dublin Vienna Madrid Prague Athens Berlin Paris Rome".split()  # noqa: SIM905
# By category: its team, the next action, and what customers write.
CATEGORIES = {
    "damaged_item": (
        "returns",
        "Send a prepaid label and ship a replacement.",
        ["my {} arrived cracked", "the {} was broken in its box", "there is a dent in my {}"],
    ),
    "late_delivery": (
        "logistics",
        "Trace the parcel and tell the customer the new date.",
        ["my {} has not come yet", "I am still waiting for the {}", "the {} is a week overdue"],
    ),
    "billing_error": (
        "payments",
        "Check the invoice and refund the difference.",
        ["I paid twice for the {}", "you overcharged me for a {}", "the bill for my {} is wrong"],
    ),
    "how_to_use": (
        "support",
        "Send the manual and offer a call.",
        ["I cannot set up my {}", "I need the guide for the {}", "I don't know how the {} works"],
    ),
}
URGENT = ["I need this fixed today.", "Please hurry.", "It cannot wait."]
CALM = ["There is no rush.", "Next week is fine.", "Thank you.", ""]
FORMS = [
    "Hello, {problem}. It is order {order}, and I live in {city}. {mood}",
    "Order {order} for {city}: {problem}. {mood}",
    "{mood} I am writing from {city} because {problem} (order {order}).",
]


def ticket(number: int) -> list[Json]:
    """Give a conversation, which ends with the right answer."""
    chance = random.Random(number)
    category, product, city = map(chance.choice, (list(CATEGORIES), PRODUCTS, CITIES))
    (team, action, problems), urgent = CATEGORIES[category], chance.random() < 0.4
    order, mood = chance.randrange(1000, 10_000), chance.choice(URGENT if urgent else CALM)
    problem = chance.choice(problems).format(product)
    text = chance.choice(FORMS).format(problem=problem, order=order, city=city, mood=mood)
    answer = {
        "order_number": order,
        "product": product,
        "customer_city": city,
        "is_urgent": urgent,
        "category": category,
        "assigned_team": team,
        "next_action": action,
    }
    turns = {"system": SYSTEM, "user": text.strip(), "assistant": json.dumps(answer)}
    return [{"role": role, "content": content} for role, content in turns.items()]
