// Each consumer warpgroup has a warp in the producer that does its waiting: for other CTAs' parts
// of a sum, and for its own to land. It permits each delivery, of dQ or of dK and dV, and is told
// when the consumer has made it. With bulk_dq it also sends dQ on from the staging buffers.
#pragma once

#include "kernels/backward/hopper/pipeline.cuh"
#include "ptx/bulk.cuh"
#include "ptx/launch_order.cuh"

namespace fa::backward::hopper {

template <class Config, class Traits>
class SumWarp {
  using Shared = Pipeline<Config, Traits>;

 public:
  FA_DEVICE SumWarp(const Params& params, int consumer) : params_(params), consumer_(consumer) {}

  FA_DEVICE void run() {
    auto queue = Shared::queue();
    auto steps = Shared::step_ring();
    ptx::wait_for_previous_kernel();  // it clears the semaphores
    while (queue.wait_for_front()) {
      const int dq_steps = Config::dq_kernel ? 0 : queue.front().steps();
      FA_NO_UNROLL for (int left = dq_steps; left > 0; left--) {
        const Step step = steps.acquire().step();
        ptx::sync_warp();
        steps.release();
        deliver_dq(step, queue.front().half * kHalfWidth);
      }
      const i64 strip = queue.front().template first_strip<Traits>(params_.problem);
      deliver(queue.front().dkv,
              params_.dkv_semaphores + strip * kKeySemaphores<Config> +
                  queue.front().half * kConsumers + consumer_,
              false);
      signal_last_delivery();
      queue.pop();
    }
  }

 private:
  FA_DEVICE void deliver_dq(const Step& step, int first_col) {
    const Range cols = Shared::dq_cols(consumer_);
    const bool staged = Config::bulk_dq && !step.dq.finishes;
    int* semaphore = params_.dq_semaphores + step.first_strip * kQuerySemaphores<Config> +
                     first_col / kSliceCols + consumer_;
    FA_NO_UNROLL for (int col = cols.begin; col < cols.end; col += Shared::kDeliveryCols) {
      if (ptx::lane_index() == 0) ptx::store_shared(permits_.slot().address, step);
      deliver(step.dq, semaphore, staged);
      if (staged) send(step, first_col + col, min(Shared::kDeliveryCols, cols.end - col));
      semaphore += kConsumers;
    }
  }

  // Returns once the consumer has delivered and the addend's wait is over. The round trips to
  // memory overlap: this semaphore is read while the last copy is in flight, and the consumer is
  // let go first.
  FA_DEVICE void deliver(Addend addend, int* semaphore, bool staged) {
    const bool waits =
        addend.waits_for > 0 && ptx::any_lane(ptx::read_count(semaphore) < addend.waits_for);
    wait_for_staging();
    if (staged || !waits) permit();
    signal_last_delivery();
    if (waits) ptx::await_count(semaphore, addend.waits_for);
    if (waits && !staged) permit();
    if (staged) ptx::global_proxy_fence();
    unsignalled_ = addend.signals ? semaphore : nullptr;
    permits_.acquire_empty();
  }

  FA_DEVICE void permit() {
    ptx::sync_warp();
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(permits_.full_barrier());
    permits_.advance();
  }

  FA_DEVICE void signal_last_delivery() {
    if (!unsignalled_) return;
    ptx::tma_store_wait<0>();
    ptx::sync_warp();
    if (ptx::lane_index() == 0) ptx::count_up(unsignalled_);
    unsignalled_ = nullptr;
  }

  // One lane for each of the consumer's warps.
  FA_DEVICE void send(const Step& step, int col, int cols) const {
    const int lane = ptx::lane_index(), strip = Shared::first_dq_strip(consumer_) + lane;
    if (lane >= kWarpgroupWarps || strip * kFragmentRows >= step.rows) return;
    const typename Shared::DqSums sums(params_.dq_sums, step.first_strip + strip);
    const u32 staging = Shared::staging(consumer_ * kWarpgroupWarps + lane);
    const int bytes = cols * kFragmentRows * sizeof(float);
    if (step.dq.starts) {
      ptx::bulk_store(sums.from_column(col), staging, bytes);
    } else {
      ptx::bulk_add(sums.from_column(col), staging, bytes);
    }
    ptx::tma_store_commit();
  }

  const Params& params_;
  const int consumer_;
  typename Shared::Permits permits_ = Shared::permits(consumer_);
  int* unsignalled_ = nullptr;
};

}  // namespace fa::backward::hopper
