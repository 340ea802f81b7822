"""Text from the bytes of a file that a person saved."""

import math

# A small file has too few accents to tell all code pages apart: "café" would pass for Russian or Urdu.
# Latin-1 reads any bytes, so a title in another code page is garbled but does not stop the file.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252", "latin_1"]


def decode_text(content: bytes) -> str:
    """Reads UTF-8, UTF-16, UTF-32 or Windows-1252, with or without a byte order mark."""
    import charset_normalizer  # Not above, as the service is installed without it.

    # A table of numbers and signs is not prose, so no reading is dropped for looking disorderly.
    readings = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    # `best` can rank valid UTF-8 below a garbled reading. UTF-16 is valid UTF-8 too, but full of NULs.
    as_utf_8 = (each for each in readings if each.encoding == "utf_8" and b"\0" not in content)
    return str(next(as_utf_8, readings.best()))
