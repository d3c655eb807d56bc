#include "tools/bench/timer.h"

#include <algorithm>
#include <array>

#include "common/types.h"

namespace lathe::tools {
namespace {

using jit::check;
using jit::driver;

constexpr int kLeastCalls = 8;
constexpr int kReplays = 15;

// A blocking stream, so that it is ordered after the copies that fill its inputs.
Owned<CUstream> make_stream() {
  CUstream stream = nullptr;
  check(driver().create_stream(&stream, CU_STREAM_DEFAULT), "create a stream");
  return {stream, driver().destroy_stream};
}

Owned<CUevent> make_event() {
  CUevent event = nullptr;
  check(driver().create_event(&event, CU_EVENT_DEFAULT), "create an event");
  return {event, driver().destroy_event};
}

}  // namespace

Timer::Timer() : stream_(make_stream()), start_(make_event()), stop_(make_event()) {}

Owned<CUgraph> Timer::capture(int calls, int sets, const std::function<void(int)>& call) const {
  check(driver().begin_capture(stream(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "begin a capture");
  std::exception_ptr failure;
  try {
    for (int i = 0; i < calls; ++i) call(i % sets);
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph graph = nullptr;
  const CUresult result = driver().end_capture(stream(), &graph);
  Owned<CUgraph> owned(graph, driver().destroy_graph);
  if (failure) std::rethrow_exception(failure);
  check(result, "end a capture");
  return owned;
}

double Timer::microseconds(int sets, const std::function<void(int set)>& call) const {
  const int calls = round_up(kLeastCalls, sets);
  const Owned<CUgraph> graph = capture(calls, sets, call);
  CUgraphExec instance = nullptr;
  check(driver().instantiate_graph(&instance, graph.get(), 0), "instantiate a graph");
  const Owned<CUgraphExec> owned(instance, driver().destroy_graph_instance);

  std::array<float, kReplays> milliseconds{};
  for (float& elapsed : milliseconds) {
    check(driver().launch_graph(instance, stream()), "replay a graph");
    check(driver().record_event(start_.get(), stream()), "record an event");
    check(driver().launch_graph(instance, stream()), "replay a graph");
    check(driver().record_event(stop_.get(), stream()), "record an event");
    check(driver().synchronize(stream()), "run a graph");
    check(driver().elapsed_time(&elapsed, start_.get(), stop_.get()), "read a time");
  }
  std::sort(milliseconds.begin(), milliseconds.end());
  return milliseconds[kReplays / 2] * 1000.0 / calls;
}

}  // namespace lathe::tools
