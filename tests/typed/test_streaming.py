from datetime import date

from pydantic import BaseModel

from codeagent.typed import output_type
from codeagent.typed.envelope import envelope_of
from codeagent.typed.streaming import ReplyWatcher
from tests.support.output_types import Cat, Dog


class Home(BaseModel):
    pets: list[Cat | Dog] | None
    by_room: dict[str, Cat | Dog]
    oldest: Cat | Dog
    visits: list[date]
    note: str


def test_finished_parts_of_a_partial_object_have_their_types_even_in_a_union():
    tom, rex = '{"name": "Tom"}', '{"name": "Rex", "bark_volume": 3}'
    text = f'{{"pets": [{tom}, {rex}], "by_room": {{"hall": {rex}}}, '
    text += f'"oldest": {tom}, "visits": ["2025-03-04"], "note": "a'
    [partial] = ReplyWatcher(envelope_of(output_type(Home)))(text)
    cat, dog = Cat(name="Tom"), Dog(name="Rex", bark_volume=3)
    assert partial.value == Home(pets=[cat, dog], by_room={"hall": dog}, oldest=cat, visits=["2025-03-04"], note="a")
