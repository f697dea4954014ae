// Guesses a sequence's next tokens from what followed its longest suffix elsewhere.
#pragma once

#include <cstdint>
#include <vector>

namespace polia {

class DraftIndex {
 public:
  using Tokens = std::vector<std::int32_t>;
  static constexpr std::size_t kLongestSuffix = 6;

  // Notes what each of tokens[start:] followed. Returns how many of them would have been guessed.
  std::size_t learn(const Tokens& tokens, std::size_t start) {
    std::size_t hits = 0;
    for (std::size_t end = start; end < tokens.size(); ++end) {
      hits += next(tokens, end) == tokens[end];
      for_suffixes(tokens, end, [&](Entry& entry, std::uint32_t tag) {
        // Boyer and Moore's vote: a token that follows more often than not is the one that stays.
        if (entry.tag != tag || (entry.token != tokens[end] && entry.votes <= 1)) {
          entry = {tag, tokens[end], 1};
        } else {
          entry.votes += entry.token == tokens[end] ? 1 : -1;
        }
      });
    }
    return hits;
  }

  // Always `count` tokens. Where nothing is known, any token is as good a guess as another.
  Tokens guess(Tokens context, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      const std::int32_t token = next(context, context.size());
      context.push_back(token < 0 ? 0 : token);
    }
    return Tokens(context.end() - count, context.end());
  }

 private:
  struct Entry {
    std::uint32_t tag;  // of the suffix; 0 in an empty entry
    std::int32_t token;
    std::int32_t votes;
  };

  // A suffix takes the place of any other that hashes to its entry, which bounds the memory.
  static constexpr int kEntryBits = 18;
  std::vector<Entry> entries_ = std::vector<Entry>(std::size_t{1} << kEntryBits);

  // Of tokens[:end], the shortest first.
  template <class Visit>
  void for_suffixes(const Tokens& tokens, std::size_t end, Visit visit) {
    std::uint64_t hash = 1;
    for (std::size_t length = 1; length <= kLongestSuffix && length <= end; ++length) {
      hash = ((hash ^ (hash >> 29)) + static_cast<std::uint32_t>(tokens[end - length])) * 0x9e3779b97f4a7c15;
      visit(entries_[hash >> (64 - kEntryBits)], static_cast<std::uint32_t>(hash >> 14) | 1);
    }
  }

  std::int32_t next(const Tokens& tokens, std::size_t end) {
    std::int32_t token = -1;
    for_suffixes(tokens, end, [&](Entry& entry, std::uint32_t tag) { token = entry.tag == tag ? entry.token : token; });
    return token;
  }
};

}  // namespace polia
