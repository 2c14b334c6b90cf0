"""Write a small task into a folder: turning payment commands into JSON. The same seed gives the same files.

`labelled.jsonl` has a few commands with their answers, and `prompts.jsonl` many without.
`test.jsonl` has phrasings and names that neither of those has.
"""

import argparse
import itertools
import json
import random
import re
from pathlib import Path

# N stands for a name, and M for an amount of money.
PHRASINGS = {
    "send": """
        Send M to N | Pay N M | Transfer M to N | Give N M | Wire M over to N | Move M to N's account
        Please send N M | Could you pay M to N? | I want to transfer M to N | I owe N M, so pay it
        N should get M from me | Make a payment of M to N | Let N have M | Put M into N's account
        Can you wire N M? | Pay back the M that N lent me | To N, send M | M goes to N, please
        I need to give M to N | Send a transfer to N for M | Go ahead and pay N the M | Refund M to N
        Help me send M over to N | I'd like to pay N M today | Get M over to N | Set up a transfer of M to N
        N needs M, send it | Kindly transfer N M | Time to pay N, it's M | Just give M to N now
        Make sure that N gets M | Would you send N a payment of M?
    """,
    "request": """
        Request M from N | Ask N for M | Bill N M | Charge N M | Collect M from N | N owes me M
        Please request M from N for me | Could you ask N to pay M? | I want to collect M from N | Get M from N
        I should get M from N | Make a request for M to N | Have N pay me M | Remind N to send me M
        Can you charge M to N? | Ask for the M that I lent N | From N, request M | M is due from N
        I need M from N | Send a bill to N for M | Go ahead and charge N the M | Invoice N for M
        Help me get M back from N | I'd like to ask N for M today | Tell N to pay me M | Set up a request of M from N
        N owes M, collect it | Kindly bill N for M | Time to charge N, it's M | Just ask N for M now
        Make sure that N pays me M | Would you send N a request for M?
    """,
}
MONEY = {
    "USD": ["${}", "{} dollars", "{} USD", "{} bucks"],
    "EUR": ["€{}", "{} euros", "{} EUR"],
    "GBP": ["£{}", "{} pounds", "{} GBP"],
}
SYLLABLES = (
    "Al An Ar Bel Cal Cor Dan Del El Em Fen Gal Hal Il Jan Jor Kar Kel Lan Lil Mar Mil Nor Ol Per Ros Sam Tal Val Wil",
    "a an as ana ek en er ette ia ian ic ida ie ina io is ita o on ora os ton us wen y",
)


def rows(count: int, phrasings: list[tuple[str, str]], names: list[str], draw: random.Random) -> list[dict[str, str]]:
    made = []
    for action, phrasing in itertools.islice(itertools.cycle(phrasings), count):
        name, amount, currency = draw.choice(names), draw.randrange(1, 500), draw.choice(list(MONEY))
        words = {"N": name, "M": draw.choice(MONEY[currency]).format(amount)}
        prompt = re.sub(r"\b[NM]\b", r"{\g<0>}", phrasing).format(**words)
        answer = {"action": action, "name": name, "amount": amount, "currency": currency}
        made.append({"prompt": f"Command: {prompt}", "completion": json.dumps(answer, separators=(",", ":"))})
    return draw.sample(made, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--labelled", type=int, default=192, help="rows with answers")
    parser.add_argument("--prompts", type=int, default=1536, help="rows without")
    parser.add_argument("--test", type=int, default=256)
    options = parser.parse_args()

    draw = random.Random(options.seed)
    names = draw.sample(every := sorted(map("".join, itertools.product(*map(str.split, SYLLABLES)))), len(every))
    shuffled = [
        [(action, each.strip()) for each in draw.sample(re.split(r"[|\n]", text.strip()), 32)]
        for action, text in PHRASINGS.items()
    ]
    phrasings = list(itertools.chain.from_iterable(zip(*shuffled, strict=True)))
    files = {
        "test": rows(options.test, phrasings[:16], names[:150], draw),
        "labelled": rows(options.labelled, phrasings[16:], names[150:], draw),
        "prompts": [{"prompt": row["prompt"]} for row in rows(options.prompts, phrasings[16:], names[150:], draw)],
    }
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        (options.folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
