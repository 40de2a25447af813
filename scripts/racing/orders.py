"""Short made-up messages from a shop's customers, and a schema to extract from them."""

import random
from collections.abc import Iterator

SYSTEM = "Extract the customer's name, their city, the product, the quantity and the order number. Answer in JSON."
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "city": {"type": "string", "maxLength": 40},
        "product": {"type": "string", "maxLength": 40},
        "quantity": {"type": "integer", "minimum": 0, "maximum": 999},
        "order_number": {"type": "string", "maxLength": 20},
    },
    "required": ["name", "city", "product", "quantity", "order_number"],
    "additionalProperties": False,
}

_FIRST_NAMES = (
    *("Amara", "Bo", "Carlos", "Dmitri", "Elena", "Farid", "Grace", "Hiro"),
    *("Ines", "Jonas", "Kavya", "Liam", "Mei", "Noor", "Olga", "Pedro"),
)
_LAST_NAMES = (
    *("Abara", "Becker", "Costa", "Dubois", "Eriksen", "Fischer", "Garcia", "Haddad"),
    *("Ito", "Jensen", "Kowalski", "Lopez", "Murphy", "Novak"),
)
_CITIES = (
    *("Accra", "Bergen", "Chicago", "Dublin", "Glasgow", "Houston", "Kyoto", "Lisbon"),
    *("Lyon", "Madrid", "Nairobi", "Osaka", "Perth", "Quito", "Turin"),
)
_PRODUCTS = (
    *("desk lamps", "wool blankets", "garden hoses", "coffee grinders", "yoga mats", "bicycle pumps", "rain jackets"),
    *("office chairs", "paint brushes", "water bottles", "phone chargers", "kitchen scales", "camping stoves"),
)
_MESSAGES = (
    "Hello, this is {name} from {city}. I ordered {quantity} {product} last week, under order {number}. {remark}",
    "Order {number}: {quantity} {product}, to be delivered to {city}. {remark} Regards, {name}",
    "{name} called from {city} about order {number}, which is for {quantity} {product}. {remark}",
    "{remark} The box should hold {quantity} {product}. "
    "My name is {name}, I live in {city}, and the order is {number}.",
    "We bought {quantity} {product} for our office in {city} (reference {number}). {remark} Thanks, {name}.",
)
_REMARKS = (
    "The parcel has still not arrived.",
    "Two of them were damaged in the post.",
    "Please send the invoice again.",
    "The colour is not the one in the picture.",
    "Could it be delivered on Friday instead?",
    "The card seems to have been charged twice.",
)


def orders(count: int) -> Iterator[dict[str, str]]:
    """Yields each message's `text`, and the `number` that it names. The messages are the same in every run."""
    chance = random.Random(0)
    for _ in range(count):
        number = f"{chance.choice('ABCDEFGH')}-{chance.randrange(10_000, 100_000)}"
        text = chance.choice(_MESSAGES).format(
            name=f"{chance.choice(_FIRST_NAMES)} {chance.choice(_LAST_NAMES)}",
            city=chance.choice(_CITIES),
            product=chance.choice(_PRODUCTS),
            quantity=chance.randrange(3, 60),
            number=number,
            remark=chance.choice(_REMARKS),
        )
        yield {"text": text, "number": number}
