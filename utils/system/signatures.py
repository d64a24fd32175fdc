"""What a file really is, where its first bytes tell. Readers ask when they fail, to name the right cause."""

import re
from os import PathLike

_HEAD_BYTES = 512
_SIGNATURES = {
    rb"\Z": "empty",
    rb"\0+\Z": "only zeros, as an interrupted copy leaves",
    rb"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` fetches",
    rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)*<(!doctype html|html|head|body)": "a web page",
    rb"(\xef\xbb\xbf)?\s*<[?A-Za-z]": "an XML file",
    rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"': "a JSON file",
    rb"\x00\x05\x16\x07": "macOS's metadata for another file",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"\x89PNG": "a PNG image",
    rb"GIF8[79]a": "a GIF image",
    rb"II[*+]\0|MM\0[*+]": "a TIFF image",
    rb"(?s)RIFF.{4}WEBP": "a WebP image",
    rb"(?s).{4}ftyp(hei|hev|mif1|msf1)": "a HEIC image",
    rb"(?s).{4}ftypavi[fs]": "an AVIF image",
    rb"(?s).{4}ftyp|RIFF.{4}AVI |\x1a\x45\xdf\xa3": "a video",
    rb"(?s).{128}DICM": "a DICOM file",
    rb"%PDF": "a PDF document",
    rb"(?s)PK\x03\x04.*?/data\.pkl": "a PyTorch file",
    rb"PK\x03\x04": "a zip archive",
    rb"\x1f\x8b": "a gzip archive",
    rb"(?s).{257}ustar": "a tar archive",
    rb"Rar!|7z\xbc\xaf": "a RAR or 7-Zip archive",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array",
    rb'(?s).{4}\0{4}\{"': "a safetensors file",
    rb"\x08[\x03-\x0f]\x12[\x01-\x20][A-Za-z]": "an ONNX model",
}


def what_it_is(path: str | PathLike[str]) -> str:
    """Words that complete "it is ...", such as "a web page". They are empty if the first bytes tell nothing."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return next((words for signature, words in _SIGNATURES.items() if re.match(signature, head)), "")
