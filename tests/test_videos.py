"""Videos as phones write them, and sources that never answer."""

import os
import socket
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import wait_for
from layouts import put

from boxwright.utils.errors import Failure, InputError
from boxwright.utils.media import reader, video
from boxwright.utils.media.sources import find_sources


def frames_of(source):
    with reader.Reader(find_sources(source, Path("runs")), 1) as opened:
        return [frame.image for batch in opened.batches(lambda: False) for frame in batch]


def write(name, picture):
    file = video.VideoFile(Path(name), 10, picture.shape[1::-1])
    file.write(picture)
    file.close()


def test_a_video_of_odd_size_keeps_its_last_column_and_row():
    picture = np.zeros((33, 65, 3), np.uint8)
    picture[-1] = picture[:, -1] = 255
    write("a.mp4", picture)
    (frame,) = frames_of("a.mp4")
    assert frame.shape == (34, 66, 3) and np.abs(frame[:33, :65].astype(int) - picture).max() < 40


def test_a_rotation_tag_is_applied_even_where_opencv_would_not(monkeypatch):
    picture = np.zeros((32, 64, 3), np.uint8)
    picture[:16, :16] = 255
    write("a.mp4", picture)
    content = Path("a.mp4").read_bytes()
    matrix = content.index(b"tkhd") + 44
    quarter_turn = struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    put("a.mp4", content[:matrix] + quarter_turn + content[matrix + len(quarter_turn) :])
    original = cv2.VideoCapture

    def as_in_4_11(*arguments):
        capture = original(*arguments)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
        return capture

    monkeypatch.setattr(cv2, "VideoCapture", as_in_4_11)
    (frame,) = frames_of("a.mp4")
    assert np.abs(frame.astype(int) - np.rot90(picture, -1)).mean() < 5


def test_a_file_that_is_no_video_is_named_for_what_it_is(capsys):
    put("a.mp4", "<!DOCTYPE html><html></html>")
    assert frames_of("a.mp4") == [] and "it is a web page" in capsys.readouterr().out


def test_an_address_that_never_answers_is_announced_and_refused(monkeypatch, capsys):
    monkeypatch.setattr(reader, "SILENT_SECONDS", 0.1)
    monkeypatch.setattr(video, "_TIMEOUT_MS", 1000)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(InputError, match="does not answer"):
        frames_of(f"http://127.0.0.1:{server.getsockname()[1]}/live")
    assert "waiting for http://127.0.0.1" in capsys.readouterr().out


def test_a_file_that_blocks_for_ever_is_given_up(monkeypatch, capsys):
    for name, seconds in {"SILENT_SECONDS": 0.1, "GIVE_UP_SECONDS": 1, "_JOIN_SECONDS": 0}.items():
        monkeypatch.setattr(reader, name, seconds)
    os.mkfifo("a.jpg")
    cv2.imwrite("0.jpg", np.zeros((8, 8), np.uint8))
    frames = []
    opened = reader.Reader(find_sources(".", Path("runs")), 1)
    with pytest.raises(Failure, match=r"a\.jpg: nothing came from it"), opened:
        for batch in opened.batches(lambda: False):
            frames += batch
    assert len(frames) == 1 and "waiting for" in capsys.readouterr().out
    Path("a.jpg").open("wb").close()  # lets the thread end
    wait_for(lambda: "skipped" in capsys.readouterr().out)
