from tests.reference import TEXTS, tokenizer


def prompt(number, length=200):
    """Real text, whose first block differs with `number`."""
    return [1000 + number, *tokenizer().encode(" ".join(TEXTS * 12))][:length]


def text(response):
    return response.json()["choices"][0]["text"]


def home(response):
    return response.headers["x-warmslot-replica"]
