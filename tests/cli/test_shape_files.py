import json

import pytest

from tests.support.records import SPECS
from tiletune.cli.shape_files import read_shapes
from tiletune.core.axes import Axis
from tiletune.core.errors import BadInput
from tiletune.core.kernel_spec import KernelSpec

SHAPES = [{"rows": 4, "width": 64, "dtype": "float32"}, {"rows": 16, "width": 128, "dtype": "bfloat16"}]
CLEAN = "rows,width,dtype\n4,64,float32\n16,128,bfloat16\n"


@pytest.fixture
def read(tmp_path):
    def read_content(content, kernel="swiglu", supplied=()):
        (tmp_path / "shapes").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_shapes(tmp_path / "shapes", SPECS[kernel], supplied)

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        ("モデルのサイズ、形状\n" + CLEAN).encode("cp932"),
        "rows,width,dtype,note\r\n4,64,fp32,注意力层的大小\r\n16,128,bf16,\r\n".encode("gbk"),
        b"\xef\xbb\xbfrows,width,dtype,note\n4,64,fp32,caf\xe9\n16,128,bf16,\n",
        CLEAN + "\0",
        "One, two, three\n" * 9 + CLEAN.replace(",", ";"),
        "# one, two, three\n" * 9 + CLEAN.replace(",", ";"),
        ("Größen, 2026\n,,\n\n" + CLEAN + ",,\n").encode("cp1252"),
        ' DType , Rows ,WIDTH,\nFP32, 4.0 ,"64",\n\n# large\ntorch.bfloat16,16,128,\n',
        "rows,width,dtype\n4,64,float32\nrows,width,dtype\n16,128,bf16",
        json.dumps(SHAPES, indent=2).encode("utf-8-sig"),
        "Model,rows,width,dtype\nsmall,4,64,fp32\nlarge,16,128,bf16",
        json.dumps({"shapes": SHAPES}).encode("utf-16"),
        "\n".join(map(json.dumps, SHAPES)).replace('"rows"', '"Rows"').replace("16,", '"16",'),
    ],
)
def test_files_as_people_save_them(read, content):
    assert read(content) == SHAPES


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
@pytest.mark.parametrize(
    "content", ["größe;layout\n8;café\n9;naïve\n", '{"größe": 8, "layout": "café"}\n{"größe": 9, "layout": "naïve"}']
)
def test_accents_in_names_and_values_survive(tmp_path, content, encoding):
    spec, path = KernelSpec("mine", (Axis("größe"), Axis("layout", "text"))), tmp_path / "shapes"
    path.write_bytes(content.encode(encoding))
    assert read_shapes(path, spec) == [{"größe": 8, "layout": "café"}, {"größe": 9, "layout": "naïve"}]


def test_utf_8_that_looks_nothing_like_prose_is_still_utf_8(tmp_path):
    spec, path = KernelSpec("mine", (Axis("m"), Axis("label", "text"))), tmp_path / "shapes"
    shapes = [{"m": 8, "label": "é" + "x" * 40}] * 100
    path.write_bytes("".join(json.dumps(shape, ensure_ascii=False) + "\n" for shape in shapes).encode())
    assert read_shapes(path, spec) == shapes


def test_decimal_commas_percentages_and_supplied_axes(read):
    content = "Mode;Density;Trans A\nSDD;0,25;TRUE\ndsd;10%;\n"
    assert read(content, "blocksparse", ["block", "m", "n", "k", "dtype"]) == [
        {"mode": "sdd", "density": 0.25, "trans_a": True},
        {"mode": "dsd", "density": 0.1},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "0,64,fp32\n", "line 4: axis 'rows'"),
        (CLEAN + '"4,096",64,fp32\n', "line 4: axis 'rows'"),
        (CLEAN + "4.096,64,fp32\n", "line 4: axis 'rows'"),
        (CLEAN + "4,096,64,fp32\n", "line 4: a value stands in a column with no name"),
        (CLEAN + "#N/A,64,fp32\n", "line 4: axis 'rows'"),
        (CLEAN + "4\0,64,fp32\n", "line 4: axis 'rows'"),
        (CLEAN + "4,64\n", "line 4: missing axis 'dtype'"),
        ("4,64,fp32\n" + CLEAN, "line 1: this looks like a shape"),
        (CLEAN.replace("dtype", "dtyp"), "line 2: unknown axis 'dtyp'"),
        ("rows,rows,width,dtype\n1,2,4,fp32", "line 2: axis 'rows' is given twice"),
        ("4,64,fp32\n", "no header row"),
        ("", "no header row"),
        ("[]", "holds no shapes"),
        ('[{"rows": 4,\n "width": }]', "line 2: not valid JSON"),
        ('[{"rows": 4, "width": 64}]', "entry 1: missing axis 'dtype'"),
        ("[[4, 64]]", "entry 1: each shape must be an object"),
        pytest.param("[[" * 10**5, "nested too deeply", id="deep"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(read, content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


def test_keys_of_any_type_on_axes_that_differ_only_in_case(tmp_path):
    spec, path = KernelSpec("mine", (Axis("N", "any"), Axis("n", "any"))), tmp_path / "shapes"
    shapes = [{"N": 0, "n": -2.0}, {"N": False, "n": "none"}]
    for content in ("N,n\n0,-2.0\nFALSE,None\n", '[{"N": 0, "n": -2.0}, {"N": false, "n": null}]'):
        path.write_text(content)
        assert repr(read_shapes(path, spec)) == repr(shapes)
    path.write_text('{"N": {"a": 1}, "n": 1}')
    with pytest.raises(BadInput, match="entry 1: axis 'N' must be"):
        read_shapes(path, spec)
