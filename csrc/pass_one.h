// Pass one, written once for every instruction set: test each element and digest each row
// (docs/digest.md) from the same load.
#pragma once

#include "extremes.h"
#include "mix.h"

namespace kvguard {
namespace {

KVGUARD_INLINE Lanes keyed(Lanes data, Lanes row_keys, Lanes word_keys) {
    return (Lanes)((Words)data + (Words)row_keys * (Words)word_keys);
}

KVGUARD_INLINE Lanes term(Lanes x) { return multiply(x, x >> 32) + x; }

template <size_t Unit>
KVGUARD_INLINE void copy_units(const uint8_t* row, const int64_t* units, size_t begin, size_t end,
                               uint8_t* to) {
    for (size_t at = begin; at < end; at += Unit)
        std::memcpy(to + (at - begin), row + units[at / Unit], Unit);
}

// Copies bytes [begin, end) of a reordered row together.
__attribute__((noinline)) const uint8_t* gather(const FieldLoop& field, const uint8_t* row, size_t begin,
                                                size_t end, uint8_t* to) {
    if (field.unit == 1) copy_units<1>(row, field.units, begin, end, to);
    else if (field.unit == 2) copy_units<2>(row, field.units, begin, end, to);
    else if (field.unit == 4) copy_units<4>(row, field.units, begin, end, to);
    else copy_units<8>(row, field.units, begin, end, to);
    return to;
}

// One step of a walk, in each of S layers.
template <int S, bool Digest, class Extremes>
struct Visit {
    const Walk& walk;
    const Step& step;
    const FieldLoop& field;
    Extremes extremes{};

    KVGUARD_INLINE const uint8_t* source(int stream) const {
        return walk.bases[step.field * kStreams + stream] + step.offset;
    }

    KVGUARD_INLINE void prefetch(int stream, size_t offset) const {
        // As an integer, since the address may lie past the end of the buffer.
        const auto base = (uintptr_t)walk.bases[step.ahead_base * kStreams + stream];
        __builtin_prefetch((const void*)(base + step.ahead + offset));
    }

    KVGUARD_INLINE Quad row_keys(uint32_t row) const {
        if (!Digest) return Quad{};
        const auto seeds = load<QuadWords>(walk.seeds + step.seed * kStreams);
        return (Quad)(mix32(seeds + (walk.first_token + row)) | 1);
    }

    KVGUARD_INLINE Lanes word_keys(size_t offset) const { return load<Lanes>(walk.word_keys + offset / 4); }

    KVGUARD_INLINE void add(uint32_t row, Quad sums) const {
        uint64_t* at = walk.sums + (walk.slots[row] * walk.heads + step.head) * kStreams;
        store(at, load<Quad>(at) + sums);
    }

    KVGUARD_INLINE void add(uint32_t row, const Lanes (&sums)[kStreams]) const {
        Quad each;
        sum_each(sums, &each);
        add(row, each);
    }

    // Bytes [begin, end) of a row. whole(stream, offset) loads a vector of it, and
    // partial(stream, offset, bytes) the shorter rest.
    template <class Whole, class Partial>
    KVGUARD_INLINE void vectors(uint32_t row, size_t begin, size_t end, Whole whole, Partial partial) {
        const Quad quad = row_keys(row);
        Lanes keys[S], sums[kStreams] = {};
        for (int s = 0; s < S; ++s) keys[s] = Lanes{} + quad[s];
        const auto take = [&](int s, size_t offset) __attribute__((always_inline)) {
            const Lanes data = whole(s, offset);
            extremes.see(data);
            if (Digest) sums[s] += term(keyed(data, keys[s], word_keys(offset)));
        };
        size_t at = begin;
        for (; at + kLineBytes <= end; at += kLineBytes) {
            for (int s = 0; s < S; ++s) {
                prefetch(s, at);
                for (int i = 0; i < kLineBytes; i += kBytes) take(s, at + i);
            }
        }
        if (at < end) {
            for (int s = 0; s < S; ++s) prefetch(s, at);
            for (; at + kBytes <= end; at += kBytes)
                for (int s = 0; s < S; ++s) take(s, at);
        }
        if (at < end) {
            const Lanes in_row = first_lanes((end - at + 7) / 8);
            for (int s = 0; s < S; ++s) {
                const Lanes data = partial(s, at, end - at);
                extremes.see(data);
                if (Digest) sums[s] += term(keyed(data, keys[s], word_keys(at)) & in_row);
            }
        }
        if (Digest) add(row, sums);
    }

    KVGUARD_INLINE void contiguous(uint32_t row, const uint8_t* const (&from)[S], size_t begin, size_t end) {
        vectors(
            row, begin, end, [&](int s, size_t at) { return load<Lanes>(from[s] + (at - begin)); },
            [&](int s, size_t at, size_t bytes) { return load_partial(from[s] + (at - begin), bytes); });
    }

    KVGUARD_INLINE void row() {
        const uint8_t* from[S];
        for (int s = 0; s < S; ++s) from[s] = source(s);
        contiguous(step.row, from, 0, field.row_bytes);
    }

    // A row of scales: here the layers, not the row, fill the vector.
    KVGUARD_INLINE void short_row() {
        const auto keys = (QuadWords)row_keys(step.row);
        Quad sums{};
        for (int s = 0; s < S; ++s) prefetch(s, 0);
        for (size_t at = 0; at < field.row_bytes; at += 8) {
            const size_t left = field.row_bytes - at;
            const auto lane = [&](int s) __attribute__((always_inline))->uint64_t {
                if (s >= S) return 0;
                const uint8_t* from = source(s) + at;
                if (left >= 8) return load<uint64_t>(from);
                if (left == 4) return load<uint32_t>(from);
                uint64_t bytes = 0;
                for (size_t i = 0; i < left; ++i) bytes |= (uint64_t)from[i] << 8 * i;
                return bytes;
            };
            const Quad data = {lane(0), lane(1), lane(2), lane(3)};
            for (size_t i = 0; i < sizeof data; i += kBytes) {
                Lanes part{};
                std::memcpy(&part, (const char*)&data + i, kBytes < sizeof data ? kBytes : sizeof data);
                extremes.see(part);
            }
            const auto words = (QuadWords)(Quad{} + load<uint64_t>(walk.word_keys + at / 4));
            const auto x = (Quad)((QuadWords)data + keys * words);
            sums += (x & 0xFFFFFFFF) * (x >> 32) + x;
        }
        if (Digest) add(step.row, sums);
    }

    KVGUARD_INLINE void pieces() {
        const auto whole = [&](int s, size_t at) {
            return load_pieces(source(s), field.units + at / kPieceBytes, 1);
        };
        // Pieces past the end repeat the row's first, which is harmless to test and is masked from the
        // digest.
        vectors(step.row, 0, field.row_bytes, whole, [&](int s, size_t at, size_t) { return whole(s, at); });
    }

    // Any order at all, by way of a copy. The row starts `skip` bytes into the step.
    __attribute__((noinline)) Extremes scatter(uint32_t row, size_t skip) {
        constexpr size_t kChunk = 256;
        uint8_t copies[S][kChunk];
        const uint8_t* from[S];
        for (size_t begin = 0; begin < field.row_bytes; begin += kChunk) {
            const size_t end = begin + kChunk < field.row_bytes ? begin + kChunk : field.row_bytes;
            for (int s = 0; s < S; ++s) from[s] = gather(field, source(s) + skip, begin, end, copies[s]);
            contiguous(row, from, begin, end);
        }
        return extremes;
    }

    // Interleaves the `8 / Unit` vectors until each piece holds whole lanes of two successive rows.
    template <int Unit, int N>
    static KVGUARD_INLINE void transpose(Lanes (&v)[N]) {
        if constexpr (Unit < 8) {
            constexpr int kVectors = N * Unit / 8;  // that make up one unit of every row
            Lanes zipped[N];
            for (int pair = 0; pair < N; pair += 2 * kVectors)
                for (int i = 0; i < kVectors; ++i)
                    zip<Unit>(v[pair + i], v[pair + kVectors + i], zipped + pair + 2 * i);
            for (int i = 0; i < N; ++i) v[i] = zipped[i];
            transpose<2 * Unit>(v);
        }
    }

    // Each 16-byte piece of a vector holds one unit of all the tile's rows, and each piece serves its own
    // lane.
    template <int Unit>
    KVGUARD_INLINE void tile() {
        constexpr int kRows = kPieceBytes / Unit, kUnits = 8 / Unit, kPieces = kBytes / kPieceBytes;
        const int32_t* slots = walk.slots + step.row;
        if (slots[0] < 0 || slots[0] != slots[kRows - 1] || !all_read(slots, kRows)) {
            for (int r = 0; r < kRows; ++r)
                if (slots[r] >= 0) extremes = Visit(*this).scatter(step.row + r, r * Unit);
            return;
        }
        // Whole vectors of rows at a time. GCC 12 miscompiles these keys when they are stored one by one.
        uint64_t keys[S][kRows < 4 ? 4 : kRows];
        for (int s = 0; Digest && s < S; ++s) {
            const auto seed = (QuadWords)(Quad{} + walk.seeds[step.seed * kStreams + s]);
            for (uint32_t r = 0; r < kRows; r += 4)
                store(
                    keys[s] + r,
                    mix32(seed + QuadWords{0, 0, 1, 1, 2, 2, 3, 3} + (walk.first_token + step.row + r)) | 1);
        }
        Lanes sums[kStreams] = {};
        const size_t lanes = field.row_bytes / 8;
        const auto take = [&](size_t lane, Lanes in_row) __attribute__((always_inline)) {
            const Lanes words = load<Lanes>(walk.tile_keys + 4 * lane);
            for (int s = 0; s < S; ++s) {
                for (int i = 0; i < kUnits * kBytes; i += kLineBytes) prefetch(s, lane * 8 * kRows + i);
                Lanes v[kUnits];
                for (int u = 0; u < kUnits; ++u) {
                    v[u] = load_pieces(source(s), field.units + lane * kUnits + u, kUnits);
                    extremes.see(v[u]);
                }
                if (!Digest) continue;
                transpose<Unit>(v);
                for (int u = 0; u < kUnits; ++u)
                    sums[s] += term(keyed(v[u], repeat_piece(keys[s] + 2 * u), words) & in_row);
            }
        };
        size_t lane = 0;
        for (; lane + kPieces <= lanes; lane += kPieces) take(lane, ~Lanes{});
        if (lane < lanes) take(lane, first_lanes(2 * (lanes - lane)));
        if (Digest) add(step.row, sums);
    }

    static KVGUARD_INLINE bool all_read(const int32_t* slots, int rows) {
        int32_t signs = 0;
        for (int r = 0; r < rows; ++r) signs |= slots[r];
        return signs >= 0;
    }
};

// Out of line, to keep the common loop small.
template <int S, bool Digest, class Extremes>
__attribute__((noinline)) Lanes visit_reordered(const Walk& walk, const Step& step, const FieldLoop& field) {
    Visit<S, Digest, Extremes> visit{walk, step, field};
    if (step.shape == Shape::kTile) {
        if (field.unit == 1) visit.template tile<1>();
        else if (field.unit == 2) visit.template tile<2>();
        else if (field.unit == 4) visit.template tile<4>();
        else visit.template tile<8>();
    } else if (walk.slots[step.row] >= 0) {
        if (step.shape == Shape::kPieces) visit.pieces();
        else visit.extremes = decltype(visit)(visit).scatter(step.row, 0);
    }
    return visit.extremes.hits(field);
}

template <int S, bool Digest, class Extremes>
KVGUARD_INLINE Lanes visit(const Walk& walk, const Step& step, const FieldLoop& field) {
    if (step.shape > Shape::kShort) return visit_reordered<S, Digest, Extremes>(walk, step, field);
    if (walk.slots[step.row] < 0) return Lanes{};
    Visit<S, Digest, Extremes> visit{walk, step, field};
    if (step.shape == Shape::kRow) visit.row();
    else visit.short_row();
    return visit.extremes.hits(field);
}

template <int S, bool Digest>
bool walk_steps(const Walk& shared) {
    const Walk walk = shared;  // a copy cannot be aliased by the stores to `sums`
    Lanes hits{};
    for (size_t i = 0; i < walk.num_steps; ++i) {
        const Step& step = walk.steps[i];
        const FieldLoop& field = walk.fields[step.field];
        switch (field.test) {
            case Test::kMax8: hits |= visit<S, Digest, Maxima<int8_t, uint8_t>>(walk, step, field); break;
            case Test::kMax16: hits |= visit<S, Digest, Maxima<int16_t, uint16_t>>(walk, step, field); break;
            case Test::kMax32: hits |= visit<S, Digest, Maxima<int32_t, uint32_t>>(walk, step, field); break;
            case Test::kMin8: hits |= visit<S, Digest, Minimum>(walk, step, field); break;
            case Test::kNone:
                if (Digest) visit<S, Digest, Untested>(walk, step, field);
        }
    }
    return any(hits);
}

bool pass_one(const Walk& walk) {
    if (walk.streams == 1) return walk.sums ? walk_steps<1, true>(walk) : walk_steps<1, false>(walk);
    return walk.sums ? walk_steps<kStreams, true>(walk) : walk_steps<kStreams, false>(walk);
}

}  // namespace
}  // namespace kvguard
