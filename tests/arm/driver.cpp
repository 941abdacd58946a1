// Serves csrc's two passes over its standard input and output, so that an emulator needs no Python.
// Every message is 64-bit words, and a list starts with its length. tests/arm/emulated.py is the other end.
#include <cstdio>
#include <cstdlib>
#include <map>

#include "isa.h"
#include "plan.h"

using namespace kvguard;

namespace {

void take(void* to, size_t bytes) {
    if (bytes && std::fread(to, bytes, 1, stdin) != 1) std::exit(0);
}

int64_t word() {
    int64_t value;
    take(&value, sizeof value);
    return value;
}

template <class Read>
auto list(Read read) {
    std::vector<decltype(read())> values(word());
    for (auto& each : values) each = read();
    return values;
}

template <class Word>
void answer(const std::vector<Word>& words) {
    const int64_t size = words.size();
    std::fwrite(&size, sizeof size, 1, stdout);
    std::fwrite(words.data(), sizeof(Word), size, stdout);
}

void serve() {
    std::map<int64_t, std::vector<uint8_t>, std::greater<>> memory;  // by the address that the caller has
    for (int64_t left = word(); left; --left) {
        auto& bytes = memory[word()];
        bytes.resize(word());
        take(bytes.data(), bytes.size());
    }
    const auto axes = [] { return list([] { return std::pair<int64_t, int64_t>{word(), word()}; }); };
    const auto small = [] { return (uint32_t)word(); };
    const auto field = [&] {
        const int64_t address = word();
        const auto& [start, bytes] = *memory.lower_bound(address);
        return FieldSpec{(uint64_t)bytes.data() + (address - start),
                         word(),
                         {small(), small(), small(), small(), small(), word() != 0},
                         small(),
                         axes(),
                         axes(),
                         axes(),
                         list([] { return (uint64_t)word(); })};
    };
    auto layers = list([&] { return list(field); });
    const Plan plan(std::move(layers), word(), find_isa("neon"));
    const Job job{list(word), list(word), list(word), list(word)};
    const bool is_pass_two = word(), digest = word();
    const int threads = word();
    if (is_pass_two) {
        std::vector<int64_t> hits;
        for (const Hit& hit : plan.locate(job))
            std::apply([&](auto... each) { hits.insert(hits.end(), {each...}); }, hit);
        answer(hits);
    } else {
        const FirstPass found = plan.scan(job, digest, threads);
        answer(found.suspects), answer(found.by_range), answer(found.by_layer);
    }
    std::fflush(stdout);
}

}  // namespace

int main() {
    for (;;) serve();
}
