from datetime import date

from pydantic import AliasChoices, AliasPath, BaseModel, Field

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


class Node(BaseModel, extra="allow"):
    size: int = Field(validation_alias=AliasChoices("bytes", "length"))
    first: date = Field(validation_alias=AliasPath("days", 0))
    owner: Cat
    by_year: dict[int, tuple[date, Cat]] = {}
    label: str = Field(default_factory=lambda data: data["owner"].name.upper())
    nodes: list["Node"] = Field(default_factory=list)


def test_an_open_model_is_built_from_aliases_defaults_and_what_has_come():
    text = '{"bytes": 3, "first": "2025-03-04", "mood": "calm", "by_year": {"2024": ["2024-01-02", {"name": "Tom"}]}, '
    [partial] = ReplyWatcher(envelope_of(output_type(Node)))(text + '"nodes": [{"bytes": 4, "owner": {"name": "Ki')
    node = partial.value
    assert (node.size, node.first, node.owner.name, node.label) == (3, date(2025, 3, 4), None, None)
    assert (node.by_year, node.model_extra) == ({2024: (date(2024, 1, 2), Cat(name="Tom"))}, {"mood": "calm"})
    assert [(each.size, each.owner.name, each.nodes) for each in node.nodes] == [(4, "Ki", [])]
