"""Extracts a record from a text. The model can write nothing but JSON that fits the class."""

from pydantic import BaseModel, Field

import radixlm as sgl

TEXT = "Lyon is a city in France, where the Rhone meets the Saone. It has 520774 inhabitants."


class City(BaseModel, extra="forbid"):
    name: str = Field(max_length=20)
    country: str = Field(max_length=20)
    population: int = Field(ge=0, le=10**8)


@sgl.function
def extract(s, text):
    s += sgl.user(text + "\n\nGive this city's name, country and population as JSON.")
    s += sgl.assistant(sgl.gen("city", max_tokens=512, json_schema=City))


def main(backend):
    city = City.model_validate_json(extract.run(TEXT, temperature=0, backend=backend)["city"])
    print(city)
    return city


if __name__ == "__main__":
    from backend import from_command_line

    main(from_command_line())
