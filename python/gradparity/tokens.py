"""Makes the file of token ids that `gradparity run --data` reads: python -m gradparity.tokens MODEL TEXT OUT"""

import argparse
import json
import os
import sys
from pathlib import Path

from .errors import InputError, say

# A thousand steps of the default batch take a quarter of a million tokens, and the engine reads files of up to 64 MiB.
MOST_CHARACTERS = 4_000_000


def write_tokens(model: str | os.PathLike[str], text: str, out: str | os.PathLike[str]) -> int:
    """Encodes the first MOST_CHARACTERS of the text with the tokenizer of a hub id or a folder. Returns the count."""
    if not text.strip():
        raise InputError("the text is empty; give a few pages")
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InputError("the tokenizer needs the transformers package; pip install transformers") from None
    source = Path(model).parent if Path(model).is_file() else model
    try:
        tokenizer = AutoTokenizer.from_pretrained(os.fspath(source), trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{model}: no tokenizer was loaded: {reason}; give a hub id, or a folder with one") from None
    # From a config alone, transformers makes a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{model}: it has no tokenizer's files; give a hub id, or a folder with a tokenizer.json")
    ids: list[int] = tokenizer(text[:MOST_CHARACTERS], verbose=False)["input_ids"]
    Path(out).write_text(json.dumps({"input_ids": ids}) + "\n")
    return len(ids)


def main() -> int:
    parser = argparse.ArgumentParser("python -m gradparity.tokens", description="Turns text into token ids for --data.")
    parser.add_argument("model", metavar="MODEL", help="a hub id, or a folder with the model's tokenizer")
    parser.add_argument("text", metavar="TEXT", type=Path, help="a text file in UTF-8")
    parser.add_argument("out", metavar="OUT", type=Path, help="the JSON file to write")
    given = parser.parse_args()
    try:
        if given.out.exists() and given.out.samefile(given.text):
            raise InputError(f"{given.out}: this would overwrite the text; choose another file")
        with given.text.open(encoding="utf-8-sig") as file:
            count = write_tokens(given.model, file.read(MOST_CHARACTERS), given.out)
    except UnicodeDecodeError:
        say(f"{given.text}: it is not UTF-8; save it again in that encoding")
    except OSError as error:
        say(f"{error.filename}: {error.strerror}; check the path")
    except InputError as error:
        say(str(error))
    else:
        print(f"{given.out}: {count} tokens")
        return 0
    return 2


if __name__ == "__main__":
    sys.exit(main())
