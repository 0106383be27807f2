import json

import pytest

from xetile.cli.shapes import Shape, read_shapes

EXPECTED = [Shape(512, 1024, 64), Shape(8, 16, 4096, batch=4, dtype="bf16")]
CASES = [{"m": 512, "n": 1024, "k": 64.0, "name": "x"}, {"M": 8, "n": "16", "k": 4096, "batch": 4, "dtype": "bfloat16"}]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="shapes.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_shapes(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        "m,n,k,batch,dtype\n512,1024,64,1,fp32\n8,16,4096,4,bf16\n",
        "m,n,k,batch,dtype\r5.12E+02,1024,6.40E+01\r# decoding\r8,16,4096,4,bf16",
        "\ufeffM;N;K;Batch;DType\r\n512,0;1024;64;;\r\n;;;;\r\n\r\n8;16;4096;4;BF16\r\n",
        "k\t m \tn\tdtype\tbatch\n64.00\t512.0\t1024.000\tfloat32\t1\n 4096 \t8\t16\tbf16\t4\n",
        'Shapes to tune\n\n,note,"m", "n",k,batch,dtype,\n0,"a, b\nc",512,1024,64,,,\n1,#2,8,16,4096,4,bf16,\n',
        "sep=;\nm;n;k;batch;dtype\n512;1024;64\nm;n;k;batch;dtype\n8;16;4096;4;bf16\n",
        json.dumps(CASES),
        "\ufeff" + json.dumps({"source": "x", "cases": CASES}),
    ],
)
def test_every_form_gives_the_same_shapes(read, content):
    assert read(content) == EXPECTED


def test_transposes_and_order_are_carried(read):
    expected = [Shape(1, 2, 3, trans_a=True, order="F")]
    assert read('[{"m": 1, "n": 2, "k": 3, "trans_a": true, "trans_b": false, "order": "F"}]') == expected
    assert read("m,n,k,Trans A,trans_b,order\n1,2,3,TRUE,0,f\n") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n\n1.024,8,8\n", "line 3: m is '1.024', which is ambiguous"),
        ("m,n,k\n1.000,8,8\n", "line 2: m is '1.000', which is ambiguous"),
        ("m;n;k\n8;1,024;8\n", "line 2: n is '1,024', which is ambiguous"),
        ("m,n,k\n1,536,8,8\n", "line 2: 4 cells, but the header names 3"),
        ("m,n,k,note\n1,536,8,8,\n", "line 2: 5 cells"),
        ("m,n,k,batch\n1,024,8,8\n", "line 2: n is '024'"),
        ("m,n,k\n8,8,2.62E+05\n", "line 2: k is '2.62E\\+05', which a spreadsheet may have rounded"),
        ("m,n,k\n8,8,1.25E+01\n", "line 2: k .* not a size"),
        ("m,n,k\n8,8,0\n", "line 2: k is '0'"),
        ("m,n,k\n8,-8,8\n", "line 2: n is '-8'"),
        ("m,n,k\n8,8.5,8\n", "line 2: n is '8.5'"),
        ('m,n,k,note\n8,8,8,"two\nlines"\n8,,8,\n', "line 4: no value for n"),
        ('m,n,k,note\n8,8,8,"open\n8,8,8,\n', "line 2: not valid CSV"),
        ("m,n,k,dtype\n8,8,8,i8\n", "line 2: dtype is 'i8', which is unknown; .*int8"),
        ("m,n,k,M\n8,8,8,8\n", "line 1: m is given twice"),
        ("m,n,k,Batch size\n8,8,8,8\n", "line 1: 'batch_size' is not read, but resembles 'batch'"),
        ("m,n,k,data type\n8,8,8,bf16\n", "resembles 'dtype'"),
        ("8,8,8\nm,n,k\n8,8,8\n", "line 1: sizes come before any header"),
        ("m,n\n8,8\n", "no header"),
        ("", "no header"),
        ("m,n,k\n", "holds no shapes"),
        ("m,n,k,note\n8,8,8,café\n".encode("latin-1"), "line 2: not UTF-8"),
        ('[\n{"m": 8,}]', "line 2: not valid JSON"),
        ('{"m": 8, "n": 8, "k": 8}', "no list of shapes"),
        ("[[8, 8, 8]]", "case 1: not an object"),
        ('[{"m": 8, "n": 8, "k": true}]', "case 1: k is 'True'"),
        ('[{"m": 8, "n": 8, "k": 1.000}]', "case 1: k is '1.000'"),
        ('[{"m": 8, "n": 8, "m": 4, "k": 8}]', "case 1: m is given twice"),
    ],
)
def test_anything_doubtful_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=f"shapes.txt.*{message}"):
        read(content)
