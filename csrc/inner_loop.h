// Runs one step of pass one in each of S layers. It tests each element and digests each row
// (docs/formats.md) from the same load.
#pragma once

#include "nonfinite.h"

namespace kvguard {
namespace {

// `Sums` holds a vector for each stream, whose lanes are added up only once a range is finished,
// and then one lane for each stream's short rows.
constexpr size_t kShortSums = kStreams * kBytes;

void drain(Sums& sums, int streams, uint64_t (&totals)[kStreams]) {
    for (int s = 0; s < streams; s += 4) {
        Lanes four[4];
        for (int i = 0; i < 4; ++i) {
            four[i] = load<Lanes>(sums.bytes + (s + i) * kBytes);
            store(sums.bytes + (s + i) * kBytes, Lanes{});
        }
        sum_each(four, totals + s);
        store(totals + s, load<Quad>(totals + s) + load<Quad>(sums.bytes + kShortSums + 8 * s));
        store(sums.bytes + kShortSums + 8 * s, Quad{});
    }
}

KVGUARD_INLINE Words combine_keys(Lanes row, Lanes word) { return (Words)row * (Words)word; }

KVGUARD_INLINE Lanes add_keys(Lanes data, Words keys) { return (Lanes)((Words)data + keys); }

KVGUARD_INLINE Lanes term(Lanes x) { return multiply(x, x >> 32) + x; }

template <size_t Unit>
KVGUARD_INLINE void copy_units(const uint8_t* row, const int64_t* units, size_t begin, size_t end,
                               uint8_t* to) {
    for (size_t at = begin; at < end; at += Unit)
        std::memcpy(to + (at - begin), row + units[at / Unit], Unit);
}

// Copies bytes [begin, end) of a reordered row into contiguous memory.
__attribute__((noinline)) void gather(const FieldLoop& field, const uint8_t* row, size_t begin, size_t end,
                                      uint8_t* to) {
    if (field.unit == 1) copy_units<1>(row, field.units, begin, end, to);
    else if (field.unit == 2) copy_units<2>(row, field.units, begin, end, to);
    else if (field.unit == 4) copy_units<4>(row, field.units, begin, end, to);
    else copy_units<8>(row, field.units, begin, end, to);
}

template <int S, class Extremes>
struct StepReader {
    const SliceArgs& slice;
    const FieldLoop& field;
    const uint8_t* const (&bases)[S];
    const int64_t offset, ahead;
    const uint32_t field_head;
    Extremes& extremes;

    KVGUARD_INLINE void prefetch(int s, size_t at) const {
        prefetch_in_order((uintptr_t)bases[s] + (ahead + at));
    }

    KVGUARD_INLINE uint64_t row_key(uint32_t row) const { return load<uint64_t>(slice.row_keys + 2 * row); }

    KVGUARD_INLINE uint8_t* running_sums(uint32_t row) const {
        return slice.sums[slice.sum_index[row] + field_head].bytes;
    }

    // Calls take(at, lanes in use, read) for each vector of bytes [begin, end), where read(stream) loads and
    // tests it. whole(stream, at) gives a vector, and partial(stream, at, bytes) the shorter rest.
    template <class Whole, class Partial, class Take>
    KVGUARD_INLINE void vectors(size_t begin, size_t end, Whole whole, Partial partial, Take take) {
        const auto one = [&](size_t at, bool starts_line) KVGUARD_LAMBDA {
            take(at, ~Lanes{}, [&](int s) KVGUARD_LAMBDA {
                if (starts_line) prefetch(s, at);
                return tested(whole(s, at));
            });
        };
        size_t at = begin;
        for (; at + kLineBytes <= end; at += kLineBytes)
            for (int i = 0; i < kLineBytes; i += kBytes) one(at + i, i == 0);
        if (at == end) return;
        for (int s = 0; s < S; ++s) prefetch(s, at);
        for (; at + kBytes <= end; at += kBytes) one(at, false);
        if (at == end) return;
        take(at, first_lanes((end - at + 7) / 8),
             [&](int s) KVGUARD_LAMBDA { return tested(partial(s, at, end - at)); });
    }

    KVGUARD_INLINE Lanes tested(Lanes data) {
        data = in_register(data);
        extremes.update(data);
        return data;
    }

    template <class Whole, class Partial>
    KVGUARD_INLINE void digest(uint32_t row, size_t begin, size_t end, Whole whole, Partial partial) {
        uint8_t* const stored = running_sums(row);
        const Lanes row_keys = Lanes{} + row_key(row);
        Lanes sums[S];
        for (int s = 0; s < S; ++s) sums[s] = load<Lanes>(stored + s * kBytes);
        vectors(begin, end, whole, partial, [&](size_t at, Lanes in_row, auto read) KVGUARD_LAMBDA {
            const Words keys = combine_keys(row_keys, load<Lanes>(slice.word_keys + at / 4));
            for (int s = 0; s < S; ++s)
                sums[s] = in_register(sums[s] + term(add_keys(read(s), keys) & in_row));
        });
        for (int s = 0; s < S; ++s) store(stored + s * kBytes, sums[s]);
    }

    KVGUARD_INLINE auto whole() const {
        return [this](int s, size_t at) KVGUARD_LAMBDA { return load<Lanes>(bases[s] + (offset + at)); };
    }

    KVGUARD_INLINE auto partial() const {
        return [this](int s, size_t at, size_t bytes)
                   KVGUARD_LAMBDA { return load_partial(bases[s] + (offset + at), bytes); };
    }

    KVGUARD_INLINE void run(size_t bytes) {
        vectors(0, bytes, whole(), partial(), [](size_t, Lanes, auto read) KVGUARD_LAMBDA {
            for (int s = 0; s < S; ++s) read(s);
        });
    }

    KVGUARD_INLINE void row(uint32_t row, size_t bytes) { digest(row, 0, bytes, whole(), partial()); }

    // Reads a short row, such as one of scales. The layers fill the vector, because the row cannot.
    KVGUARD_INLINE void short_row(uint32_t row, size_t skip, size_t bytes) {
        uint8_t* const stored = running_sums(row) + kShortSums;
        for (int s = 0; s < S; ++s) prefetch(s, 0);
        for (size_t at = 0; at < bytes; at += 8) {
            const size_t left = bytes - at;
            const auto lane = [&](int s) KVGUARD_LAMBDA -> uint64_t {
                if (s >= S) return 0;
                const uint8_t* from = bases[s] + (offset + skip + at);
                if (left >= 8) return load<uint64_t>(from);
                if (left == 4) return load<uint32_t>(from);
                uint64_t bits = 0;
                for (size_t i = 0; i < left; ++i) bits |= (uint64_t)from[i] << 8 * i;
                return bits;
            };
            const auto words = (QuadWords)(Quad{} + load<uint64_t>(slice.word_keys + at / 4));
            const auto keys = (QuadWords)(Quad{} + row_key(row)) * words;
            for (int s = 0; s < S; s += 4) {
                const Quad data = {lane(s), lane(s + 1), lane(s + 2), lane(s + 3)};
                extremes.update(data);
                const auto x = (Quad)((QuadWords)data + keys);
                store(stored + 8 * s, load<Quad>(stored + 8 * s) + multiply_quads(x, x >> 32) + x);
            }
        }
    }

    // Reads four rows at once, one in each lane.
    template <bool Interleaved>
    KVGUARD_INLINE void four_rows(uint32_t row) {
        uint8_t* const stored = running_sums(row);
        for (size_t at = 0; at < (Interleaved ? field.row_bytes : 8); at += 8) {
            const auto words = (QuadWords)(Quad{} + load<uint64_t>(slice.word_keys + at / 4));
            const auto keys = load<QuadWords>(slice.row_keys + 2 * row) * words;
            for (int s = 0; s < S; ++s) {
                prefetch(s, 4 * at);
                const auto data = load<Quad>(bases[s] + (offset + 4 * at));
                extremes.update(data);
                const auto x = (Quad)((QuadWords)(Interleaved ? deinterleave(data) : data) + keys);
                const Quad terms = multiply_quads(x, x >> 32) + x;
                uint8_t* const sum = stored + s * kBytes;
                if constexpr (kBytes >= sizeof terms) store(sum, load<Quad>(sum) + terms);
                else store(sum, load<uint64_t>(sum) + terms[0] + terms[1] + terms[2] + terms[3]);
            }
        }
    }

    KVGUARD_INLINE void pieces(uint32_t row) {
        const auto whole = [&](int s, size_t at) KVGUARD_LAMBDA {
            return load_pieces(bases[s] + offset, field.units + at / kPieceBytes, 1);
        };
        // Pieces past the end repeat the row's first, which is safe to test and is masked from the digest.
        digest(row, 0, field.row_bytes, whole,
               [&](int s, size_t at, size_t) KVGUARD_LAMBDA { return whole(s, at); });
    }

    // Reads a row in any order, by way of a copy. The row starts `skip` bytes into the step.
    KVGUARD_INLINE void scatter(uint32_t row, size_t skip) {
        constexpr size_t kChunk = 256;
        uint8_t copies[S][kChunk];
        for (size_t begin = 0; begin < field.row_bytes; begin += kChunk) {
            const size_t end = begin + kChunk < field.row_bytes ? begin + kChunk : field.row_bytes;
            for (int s = 0; s < S; ++s) gather(field, bases[s] + (offset + skip), begin, end, copies[s]);
            digest(
                row, begin, end, [&](int s, size_t at) { return load<Lanes>(copies[s] + (at - begin)); },
                [&](int s, size_t at, size_t bytes) {
                    return load_partial(copies[s] + (at - begin), bytes);
                });
        }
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

    // Each 16-byte piece of a vector holds one unit of all the tile's rows, and serves its own lane.
    template <int Unit>
    KVGUARD_INLINE void tile(uint32_t row) {
        constexpr int kRows = kPieceBytes / Unit, kUnits = 8 / Unit, kPieces = kBytes / kPieceBytes;
        uint8_t* const stored = running_sums(row);
        const size_t lanes = field.row_bytes / 8;
        const auto take = [&](size_t lane, Lanes in_row) KVGUARD_LAMBDA {
            Words keys[kUnits];
            for (int u = 0; u < kUnits; ++u)
                keys[u] = combine_keys(repeat_piece(slice.row_keys + 2 * row + 4 * u),
                                       load<Lanes>(slice.tile_keys + 4 * lane));
            for (int s = 0; s < S; ++s) {
                for (int i = 0; i < kUnits * kBytes; i += kLineBytes) prefetch(s, lane * 8 * kRows + i);
                Lanes v[kUnits], sum = load<Lanes>(stored + s * kBytes);
                for (int u = 0; u < kUnits; ++u)
                    v[u] = tested(load_pieces(bases[s] + offset, field.units + lane * kUnits + u, kUnits));
                transpose<Unit>(v);
                for (int u = 0; u < kUnits; ++u) sum += term(add_keys(v[u], keys[u]) & in_row);
                store(stored + s * kBytes, sum);
            }
        };
        size_t lane = 0;
        for (; lane + kPieces <= lanes; lane += kPieces) take(lane, ~Lanes{});
        if (lane < lanes) take(lane, first_lanes(2 * (lanes - lane)));
    }
};

}  // namespace
}  // namespace kvguard
