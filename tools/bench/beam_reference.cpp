#include "tools/bench/beam_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lathe::beam {

Values reference_log_probs(Values logits, const Values& bias, Bias place) {
  const auto add_bias = [&] {
    for (std::size_t i = 0; i < bias.size(); ++i) logits[i] += bias[i];
  };
  if (place == Bias::before) add_bias();
  const double most = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - most);
  const double log_sum = std::log(sum);
  for (double& logit : logits) logit = logit - most - log_sum;
  if (place == Bias::after) add_bias();
  std::replace_if(
      logits.begin(), logits.end(), [](double x) { return std::isnan(x); }, -HUGE_VAL);
  return logits;
}

std::vector<int> reference_top(const Values& log_probs, std::size_t k) {
  std::vector<int> tokens(log_probs.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const auto end = tokens.begin() + static_cast<std::ptrdiff_t>(std::min(k, tokens.size()));
  std::partial_sort(tokens.begin(), end, tokens.end(), [&](int a, int b) {
    return log_probs[a] != log_probs[b] ? log_probs[a] > log_probs[b] : a < b;
  });
  tokens.erase(end, tokens.end());
  std::erase_if(tokens, [&](int token) { return log_probs[token] == -HUGE_VAL; });
  return tokens;
}

void ReferenceSearch::step(const std::vector<Values>& log_probs, bool stop) {
  struct Candidate {
    double key;
    int parent;
    int token;
    double log_prob;
  };
  if (done) return;
  const std::size_t width = options.beams;
  const bool is_last = ++steps >= options.max_steps || stop;
  const auto penalised = [&](double cum, std::size_t length) {
    return cum / std::pow(length, options.length_penalty);
  };
  const auto note_gap = [&](double a, double b) {
    if (a != b) margin = std::min(margin, std::abs(a - b) / std::max(std::abs(a), std::abs(b)));
  };

  std::vector<Candidate> candidates;
  for (int parent = 0; parent < std::ssize(beams); ++parent) {
    const Path& from = beams[parent];
    const double spread = options.diversity_rate * parent;
    if (from.finished) {
      candidates.push_back({from.score + spread, parent, from.tokens.back(), 0});
      continue;
    }
    const Values& row = log_probs[log_probs.size() == 1 ? 0 : parent];
    for (const int token : reference_top(row, width + options.ends.size() + 1)) {
      const double cum = from.cum + row[token];
      candidates.push_back(
          {(options.pooled ? cum : penalised(cum, steps)) + spread, parent, token, row[token]});
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::key);

  std::vector<Path> next;
  if (!options.pooled) pool.clear();
  for (std::size_t rank = 0; rank < candidates.size() && next.size() < width; ++rank) {
    const Candidate& candidate = candidates[rank];
    if (rank + 1 < candidates.size()) note_gap(candidate.key, candidates[rank + 1].key);
    Path path = beams[candidate.parent];
    path.parent = candidate.parent;
    if (!path.finished) {
      path.tokens.push_back(candidate.token);
      path.log_probs.push_back(candidate.log_prob);
      path.cum += candidate.log_prob;
      path.score = penalised(path.cum, path.tokens.size());
      path.finished = std::ranges::count(options.ends, candidate.token) > 0;
    }
    const bool leaves = options.pooled && (path.finished || is_last);
    if ((leaves || !options.pooled) && rank < width) pool.push_back(path);
    if (!leaves) next.push_back(path);
    if (is_last && rank + 1 == width) break;
  }
  beams = next;
  std::ranges::stable_sort(pool, std::greater(), &Path::score);
  for (std::size_t i = 1; i < pool.size(); ++i) note_gap(pool[i - 1].score, pool[i].score);
  pool.resize(std::min(pool.size(), width));

  double best = -HUGE_VAL;
  for (const Path& path : beams) best = path.finished ? best : std::max(best, path.cum);
  done = is_last || best == -HUGE_VAL;
  if (done || !options.pooled || pool.size() < width) return;
  const bool may_grow = options.stopping == Stopping::never && options.length_penalty > 0;
  const double bound = penalised(best, may_grow ? options.max_steps : steps);
  note_gap(bound, pool.back().score);
  done = options.stopping == Stopping::early || bound <= pool.back().score;
}

}  // namespace lathe::beam
