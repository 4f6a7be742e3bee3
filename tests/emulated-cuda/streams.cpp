// Streams and events. Nothing runs until the host waits, and then only what that wait covers.
#include <deque>
#include <map>

#include "emulator.h"

#define REQUIRE(condition, code) \
  if (!(condition)) return refuse(code, "%s: expected %s", __func__, #condition)

struct Stream;

// The point in a stream after its first `count` items.
struct Mark {
  Stream* stream = nullptr;
  uint64_t count = 0;
};

struct Item {
  std::function<int()> work;
  Mark after;
};

struct Stream {
  std::deque<Item> pending;
  uint64_t done = 0;
  bool destroyed = false;
  Mark end() { return {this, done + pending.size()}; }
};

// No stream is ever freed, since marks point to them.
static std::deque<Stream> streams;
static std::map<void*, Mark> events;

bool is_stream(void* handle) {
  for (Stream& stream : streams) {
    if (&stream == handle) return !stream.destroyed;
  }
  return false;
}

void enqueue(void* stream, std::function<int()> work) {
  if (mode() == Mode::COUNT) return;
  static_cast<Stream*>(stream)->pending.push_back({std::move(work), {}});
}

static bool is_reached(Mark mark) { return !mark.stream || mark.stream->done >= mark.count; }

static void run_next(Stream& stream) {
  if (!sticky && stream.pending.front().work) sticky = stream.pending.front().work();
  stream.pending.pop_front();
  stream.done++;
}

static int reach(Mark mark) {
  // A wait that is missing shows when the other stream runs late, or when it runs early.
  static const bool eager = getenv("EMULATED_CUDA_EAGER");
  while (!is_reached(mark)) {
    reach(mark.stream->pending.front().after);
    for (Stream& other : streams) {
      bool runs_early = eager && &other != mark.stream && &other != &streams.front();
      while (runs_early && !other.pending.empty() && is_reached(other.pending.front().after)) run_next(other);
    }
    if (!is_reached(mark) && is_reached(mark.stream->pending.front().after)) run_next(*mark.stream);
  }
  return sticky;
}

int drain_all() {
  for (Stream& stream : streams) reach(stream.end());
  return sticky;
}

API int cuStreamCreate(void** stream, unsigned flags) {
  ENTER();
  REQUIRE(flags <= 1, INVALID_VALUE);
  *stream = &streams.emplace_back();
  return SUCCESS;
}

API int cuStreamSynchronize(Stream* stream) {
  ENTER();
  REQUIRE(is_stream(stream), INVALID_HANDLE);
  record("wait");
  return reach(stream->end());
}

API int cuStreamDestroy_v2(Stream* stream) {
  ENTER();
  REQUIRE(is_stream(stream), INVALID_HANDLE);
  stream->destroyed = true;
  return SUCCESS;
}

API int cuEventCreate(void** event, unsigned flags) {
  ENTER();
  REQUIRE(flags <= 7, INVALID_VALUE);
  events[*event = new char] = {};
  return SUCCESS;
}

API int cuEventRecord(void* event, Stream* stream) {
  ENTER();
  REQUIRE(events.count(event) && is_stream(stream), INVALID_HANDLE);
  events[event] = stream->end();
  return SUCCESS;
}

API int cuStreamWaitEvent(Stream* stream, void* event, unsigned flags) {
  ENTER();
  REQUIRE(events.count(event) && is_stream(stream) && flags == 0, INVALID_HANDLE);
  stream->pending.push_back({nullptr, events[event]});
  return SUCCESS;
}

API int cuEventDestroy_v2(void* event) {
  ENTER();
  REQUIRE(events.erase(event), INVALID_HANDLE);
  delete static_cast<char*>(event);
  return SUCCESS;
}
