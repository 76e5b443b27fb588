"""Making a section's blocks shorter, by deflate or by arithmetic coding."""

import zlib

import numpy as np

from leanrec.host.paging import Data
from leanrec.kernels.data.arithmetic import code

_RAW_DEFLATE = -15
_SHORT = 2**16  # bytes, beyond which arithmetic coding would slow loading down
_BY_BYTE = 0x07  # the first bytes of arithmetic codes: no deflate stream starts with either
_BY_BIT = 0x0F
_PHRASES = (
    b'{"ids":{"@":["u1",]},"popularity":,"users":,"histories":,"history_length":,"features":null,'
    b'"feature_count":0,"attributes":null,"time":,"repeats":false,"leaders":[,"encoder":,"ranked":'
    b'"retriever","side":{"values":,"scale":"uniform","sparse","weights":,"joins":[{"key":'
    b'"regression","mean":,"spread":"multiclass","classes":["role":"time","per_second":'
    b'"pnn","residual","products":"model":"lr","dim":0,"hidden":[],"epochs":,"dropout":0.1,'
    b',"levels":{"@":["u1",{"bits":8,"shapes":[[1],[1],[32,16],[16],[1,16],[1]],"codes":{"@":["i1",'
    b']},"floats":{"@":["f2",]},"sum":{"linear":1,"pairwise":1,"layers":[[2,3],[4,5],[6,7]]}}'
    b'{"layer":["TableEmbedding",{"embedding_dim":17,"num_embeddings":}],"keys":{"least":[0,0,0,0,'
    b'0],"print":[0,0,17,0],"n":[,0,0,"w":[0,0,0,16,0,0],"low":{"@":["u1",]},"high":{"@":["u1",]}},'
    b'"tables":{"table":["tiered",{"groups":[[,0,0]],"tiers":{"@":["u1",]},"bits":{"@":["u1",]},'
    b'"steps":{"@":["u1",]},"frames":{"@":["f2",]},"codes":{"@":["u1",]}}]}}'
    b'{"schema":{"columns":[{"name":"user_id","role":"categorical","whole":true,"holds":"number",'
    b'"edges":[],"separator":"|"},{"name":"item","role":"numeric","whole":false,"holds":"number",'
    b'"edges":[1.0,2.0,.5,.0],"span":[0.0,.0],"separator":"|"},{"name":"","role":"list","whole":'
    b'"role":"categorical","whole":false,"holds":"text","edges":[],"separator":"|"}],"crosses":[],'
    b'"histories":[],"counters":[],"labels":[{"name":"label","objective":"binary","positive":"1",'
    b'"negative":"0"}],"dropped":{"":"categorical"},"header":[],"continuous":false},"recipe":{'
    b'"model":"deepfm","embedding":"adaptive","dim":16,"hidden":[64,32],"batch_size":4096,'
    b'"min_count":2,"columns":{}},"numbers":{"@":["f8",8]},"profile":{"floats":{"@":["f2",]},'
    b'"bins":{"@":["u1",,9]}}}'
)
"""Deflate's preset dictionary for JSON. It is part of the format, and never changes."""


def _deflated(data: Data, strategy: int, known: bytes = b"") -> bytes:
    squeezer = zlib.compressobj(9, wbits=_RAW_DEFLATE, strategy=strategy, zdict=known)
    return squeezer.compress(data) + squeezer.flush()


def _coded(data: Data, mark: int) -> bytes:
    coded = np.zeros(len(data), np.uint8)  # a code that is cut short here is too long to be used
    length = code(np.frombuffer(bytearray(data), np.uint8), coded, mark == _BY_BYTE, False)
    return bytes([mark]) + coded[:length].tobytes()


def shrink_json(text: bytes) -> bytes:
    """A form of the text that `expand` reads."""
    return _deflated(text, zlib.Z_DEFAULT_STRATEGY, _PHRASES)


def shrink(data: Data) -> Data:
    """Small integers or packed bits, in a shorter form that `expand` reads, or else as they are."""
    forms = [data, _deflated(data, zlib.Z_RLE)]
    if len(data) < _SHORT:
        forms += [_coded(data, mark) for mark in (_BY_BYTE, _BY_BIT)]
    return min(forms, key=len)


def expand(block: memoryview, most: int) -> bytes:
    """What was shrunk: JSON of at `most` so many bytes, or an array of just so many."""
    if not len(block) or block[0] not in (_BY_BYTE, _BY_BIT):
        return zlib.decompressobj(_RAW_DEFLATE, _PHRASES).decompress(block, max(most, 1))
    if most >= _SHORT:
        raise ValueError("an arithmetic code that is too long")
    plain = np.zeros(most, np.uint8)
    code(plain, np.array(block[1:], np.uint8), block[0] == _BY_BYTE, True)
    return plain.tobytes()
