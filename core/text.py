"""Text from the bytes of a file that a person saved."""

import codecs
import math

# A small file has too few accents to tell all code pages apart: "café" would pass for Russian or Urdu.
# Latin-1 reads any bytes, so a title in another code page is garbled but does not stop the file.
_NARROW = ["utf_8", "cp1252", "latin_1"]
# In these every digit has a NUL beside it. Nearly any other bytes would pass for Chinese in UTF-16.
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def decode_text(content: bytes) -> str:
    """Reads UTF-8, UTF-16, UTF-32 or Windows-1252, with or without a byte order mark."""
    import charset_normalizer  # Not above, as the service is installed without it.

    is_wide = b"\0" in content.rstrip(b"\0")
    # A table of numbers and signs is not prose, so no reading is dropped for looking disorderly.
    readings = charset_normalizer.from_bytes(
        content.removeprefix(codecs.BOM_UTF8), cp_isolation=_WIDE * is_wide + _NARROW, threshold=math.inf
    )
    # `best` can rank valid UTF-8 below a garbled reading.
    return str(next((each for each in readings if each.encoding == "utf_8" and not is_wide), readings.best()))
