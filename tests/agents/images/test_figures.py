import pytest

from codeagent import CodeAgent, ConfigurationError
from tests.support.code import everything_sent, told, writes
from tests.support.images import RED, images_sent, opened, saved, solid

PLOT = "import matplotlib.pyplot as plt\nplt.figure(facecolor='red')\nplt.plot([1, 3, 2])"


def saving(data, count=1, prefix="a"):
    return f"for n in range({count}):\n    with open(f'{prefix}{{n}}.png', 'wb') as file:\n        file.write({data!r})"


def test_the_model_sees_its_figure(driver):
    model = writes(PLOT, "result = 3")
    assert driver.answer(CodeAgent(model, output_type=int, show_figures=True), "Peak?").value == 3
    assert "you also see the matplotlib figures" in model.requests[0].messages[0].text
    assert [opened(part).getpixel((0, 0)) for part in images_sent(model.requests[1])] == [RED]


@pytest.mark.parametrize("options", [{}, {"show_figures": True, "private": True}])
def test_it_sees_none_by_default_or_in_private(options):
    model = writes(saving(saved(solid())), "result = 3")
    assert CodeAgent(model, output_type=int, **options).answer("Peak?").artifacts
    assert images_sent(model.requests[1]) == []
    assert "figures" not in everything_sent(model)


def test_their_number_is_capped_for_a_step_and_for_the_conversation():
    model = writes(*(saving(saved(solid()), 6, prefix) for prefix in "abcd"), "result = 3")
    CodeAgent(model, output_type=int, show_figures=True).answer("Peak?")
    assert [len(images_sent(request)) for request in model.requests] == [0, 4, 8, 12, 12]
    assert "2 more figures" in told(model, 1)
    assert "6 more figures" in told(model, 4)


@pytest.mark.parametrize(
    "data", [b"junk", saved(solid(), "tiff"), saved(solid(0, (5000, 5000), "1"))], ids=["junk", "tiff", "huge"]
)
def test_a_file_that_is_no_plain_png_is_left_out(data):
    model = writes(saving(data), "result = 3")
    assert CodeAgent(model, output_type=int, show_figures=True).answer("Peak?").value == 3
    assert images_sent(model.requests[1]) == []
    assert "a0.png is not shown" in told(model)


def test_it_needs_an_output_type():
    with pytest.raises(ConfigurationError, match="needs an output_type"):
        CodeAgent(writes(), show_figures=True)
