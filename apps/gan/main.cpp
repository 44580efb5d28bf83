// cairn-gan: trains a generator of images against a discriminator, which learns to tell them from real ones.
//
// Read gan.h for the networks and their losses. Here are the settings, the two halves of a step, and the loop.
#include <numeric>

#include "apps/common/trainer.h"
#include "apps/gan/gan.h"
#include "apps/gan/image_batches.h"
#include "apps/gan/sample_writer.h"
#include "cairn/autograd/autocast.h"
#include "cairn/optim/average.h"

namespace cairn::apps::gan {
namespace {

struct Options {
  TrainingOptions training{.steps = 6000, .batch = 16, .lr = 1e-3};
  std::string data;
  std::string out = "cairn-gan-out";
  Config net{};
  double r1 = 2;
  double path_length = 0.1;
  int64_t penalty_every = 4;
  double average = 0.99;
  int64_t sample_every = 500;

  void add_to(Flags& flags) {
    flags.add("data", &data,
              "A directory of PNG and JPEG files, or an IDX file [shapes that the program draws]",
              {.placeholder = "PATH", .on_resume = OnResume::not_saved});
    flags.add("out", &out, "Write sample grids and a loss plot here",
              {.placeholder = "DIR", .on_resume = OnResume::changeable, .path_kind = PathKind::output});
    flags.add("sample-every", &sample_every, "Steps between two grids", {.on_resume = OnResume::changeable});
    flags.add("size", &net.size, "Side of the images: 4, 5, 6 or 7 times a power of two",
              {.min = 8, .max = 1024});
    flags.add("width", &net.width, "Channels at full size", {.max = 1 << 14});
    flags.add("latent", &net.latent, "Random numbers behind one image", {.max = 1 << 16});
    flags.add("spectral-norm", &net.spectral_norm, "Normalise the discriminator's weights");
    flags.add("r1", &r1, "Weight of the R1 penalty", {.min = 0});
    flags.add("path-length", &path_length, "Weight of the path-length penalty", {.min = 0});
    flags.add("penalty-every", &penalty_every, "Apply both every so many steps, that many times as strongly");
    flags.add("average", &average, "Decay of the averaged generator, which draws the grids",
              {.min = 0, .max = 1});
    training.add_to(flags);
  }

  void validate() const {
    check(net.smallest()[1] < 8, "--size {} is not 4, 5, 6 or 7 times a power of two, as 28, 32, 48 and 64 are",
          net.size);
    check(training.scaling.tensor_parallel == 1,
          "--tensor-parallel splits transformer blocks, and a GAN has none; use --zero to shard the networks "
          "among ranks");
  }
};

/// The last block of the generator alone has 9 channels^2 weights, and needs a few feature maps at full size.
void check_size(const Options& o, const Run& run) {
  const auto channels = static_cast<double>(o.net.channels(o.net.levels() - 1));
  run.check_fits(2 * (9 * channels * channels) + static_cast<double>(o.net.latent * o.net.smallest().product()),
                 static_cast<double>(3 * o.training.batch * o.net.width) * std::pow(o.net.size, 2));
}

/// Each level saves about 30 feature maps in the passes of a step with its penalties. Little of a gradient
/// penalty can be evicted, so the widest layer counts as half of them.
PassSizes estimate_pass_sizes(const Options& o, DType dtype) {
  int64_t elements = 0;
  for (int level = 0; level <= o.net.levels(); ++level)
    elements += 30 * o.net.channels(level) * (o.net.size >> level) * (o.net.size >> level);
  const int64_t bytes = o.training.batch * elements * size_of(dtype), channels = o.net.channels(o.net.levels());
  return {.saved_bytes = bytes,
          .layer_bytes = bytes / 2,
          .matrix_elements = std::max(9 * channels * channels, 8 * o.net.width * o.net.smallest().product())};
}

/// Both networks, the averaged generator, and all else that training changes.
class Gan {
 public:
  Gan(const Options& options, Run& run, const ImageBatches& images)
      : options_(options),
        run_(run),
        images_(images),
        generator_(make_generator(options.net)),
        average_(make_generator(options.net)),
        discriminator_(make_discriminator(options.net)),
        generator_trainer_(run, prepare_network(generator_, "generator"), kOptimizerDefaults, "generator_"),
        discriminator_trainer_(run, prepare_network(discriminator_, "discriminator"), kOptimizerDefaults,
                               "discriminator_") {
    prepare_network(average_, "average").requires_grad_(false);
    optim::update_average(average_, generator_, 0);
    run.state().add("usual_length", mean_path_length_);  // The name in released saves.
  }

  /// The discriminator learns to tell real images from the generator's.
  ///
  /// Undoing this update would need a copy of the discriminator and its optimizer. So it is committed, with its
  /// loss in the notes, and a run that stops in the second half of a step resumes there.
  Loss train_discriminator() {
    if (const auto loss = json_find<double>(run_.notes(), kPendingLoss); loss && !run_.is_trial())
      return {*loss, global_batch()};
    generator_.requires_grad_(false);
    discriminator_.requires_grad_(true);
    const Tensor real =
        images_.at(select_local_rows(randint(0, images_.count(), {global_batch()}))).to(run_.device());
    const Tensor latents = draw_local_noise({options_.net.latent});
    const double r1 = get_penalty_weight(options_.r1);
    const auto loss = [&](int64_t first, int64_t end) {
      const Tensor fake = generator_(latents.slice(0, first, end));
      return discriminator_loss(discriminator_, real.slice(0, first, end), fake, r1);
    };
    const Loss result = discriminator_trainer_.step({real.size(0), real.size(0), loss});
    if (run_.is_trial()) return result;
    run_.notes()[kPendingLoss] = result.mean;
    run_.get_transaction().commit();
    return result;
  }

  /// Updates the generator to raise the scores of its images. Gradients pass through the frozen discriminator.
  Loss train_generator() {
    generator_.requires_grad_(true);
    discriminator_.requires_grad_(false);
    const Config& net = options_.net;
    const double weight = get_penalty_weight(options_.path_length);
    const Tensor latents = draw_local_noise({net.latent});
    const Tensor directions = weight > 0 ? draw_local_noise({net.colors, net.size, net.size}) : Tensor();
    Tensor total_length = zeros({}, latents.options());
    const auto loss = [&](int64_t first, int64_t end) {
      const Tensor latent = latents.slice(0, first, end).requires_grad_(weight > 0);
      const Tensor fake = generator_(latent);
      if (weight == 0) return generator_loss(discriminator_, fake);
      const Tensor lengths = path_lengths(fake, latent, directions.slice(0, first, end));
      total_length += sum(lengths.detach());
      return generator_loss(discriminator_, fake) + weight * sum_of_squares(lengths - mean_path_length_);
    };
    const Loss result = generator_trainer_.step({latents.size(0), latents.size(0), loss});
    if (run_.is_trial()) return result;
    if (weight > 0) mean_path_length_ += 0.1 * (compute_batch_mean(total_length.item()) - mean_path_length_);

    // Early weights are poor, so the decay starts low.
    const auto steps = static_cast<double>(run_.step());
    optim::update_average(average_, generator_, std::min(options_.average, steps / (steps + 10)));
    run_.notes().erase(kPendingLoss);
    return result;
  }

  void check_updated() const {
    discriminator_trainer_.check_updated();
    generator_trainer_.check_updated();
  }

  /// The averaged generator's images, always for the same latents.
  Tensor samples() {
    const NoGrad no_grad;
    const Autocast precision(run_.dtype());
    Generator random;  // Separate, so that the training's random state is unchanged.
    Tensors parts = split(randn({SampleWriter::kCount, options_.net.latent}, {.generator = &random}),
                          options_.training.batch);
    for (Tensor& part : parts) part = average_(part.to(run_.device())).to(Device{});
    return cat(parts);
  }

 private:
  /// Adam with no momentum, which would make each network overshoot the other.
  static inline const OptimizerDefaults kOptimizerDefaults{.betas = {0, 0.99}, .max_grad_norm = 0};
  static constexpr const char* kPendingLoss = "pending_discriminator_loss";

  nn::Module& prepare_network(nn::Module& net, const std::string& name) {
    run_.prepare_model(net, ModuleSelection{}.among<Residual>(), name);
    run_.state().add(name, net);
    return net;
  }

  /// A penalty costs about as much as the rest of its step, and works as well if it is applied periodically.
  double get_penalty_weight(double weight) const {
    const bool is_due = run_.is_trial() || run_.step() % options_.penalty_every == 0;
    return is_due ? weight * static_cast<double>(options_.penalty_every) : 0;
  }

  // Every rank draws for the whole batch and selects its rows, so the number of ranks changes no random number.

  int64_t global_batch() const { return run_.get_loader_options().global_batch_size; }
  Tensor select_local_rows(const Tensor& all) const {
    const nn::LoaderOptions local = run_.get_loader_options();
    return all.slice(0, local.rank * local.batch_size, (local.rank + 1) * local.batch_size);
  }
  Tensor draw_local_noise(const Shape& row) const {
    return select_local_rows(randn(row.inserted(0, global_batch()), {.device = run_.device()}));
  }
  double compute_batch_mean(double local_sum) const {
    const std::vector<double> sums = run_.mesh().data.exchange_values(local_sum, "sum path lengths");
    return std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(global_batch());
  }

  const Options& options_;
  Run& run_;
  const ImageBatches& images_;
  nn::Sequential generator_, average_, discriminator_;
  Trainer generator_trainer_, discriminator_trainer_;
  double mean_path_length_ = 0;  // A running mean, which is the target of the path-length penalty.
};

int train(int argc, const char* const* argv) {
  Options options;
  const TrainingOptions& training = options.training;
  Flags flags("cairn-gan", "Trains a GAN on images.");
  options.add_to(flags);
  if (!flags.parse(argc, argv)) return 0;
  options.validate();
  Run run(training, flags);
  options.validate();  // Again, since a save or a DeepSpeed config may have set flags.
  check_size(options, run);
  const ImageBatches images(
      run, options.data, options.net.size,
      {.excluded_directory = options.out,
       .spill_directory = run.get_scratch_directory(),
       .max_decode_bytes = std::max(ImageReadOptions().max_decode_bytes, run.get_host_budget_bytes())});
  options.net.colors = images.colors();

  manual_seed(static_cast<uint64_t>(training.seed));
  Gan gan = [&] {
    const nn::DeferInit defer;  // Each rank initializes one weight at a time, and retains only its shard.
    return Gan(options, run, images);
  }();
  if (!flags.is_provided("out") && !run.resumed()) options.out = run.create_unique_directory(options.out);
  SampleWriter sample_writer(run, options.out);
  const auto run_largest_step = [&] {
    gan.train_discriminator();
    gan.train_generator();
    (void)gan.samples();
  };
  if (!run.start("images", {estimate_pass_sizes(options, run.dtype()), run_largest_step, "--size or --width"}))
    return 0;
  sample_writer.write_real_images(images);
  print_line("Training a GAN ({}, {}) on {}.", training.dtype, training.memory.format_flags(),
             images.description());

  Tensor samples;
  const bool completed = run.train([&] {  // Ctrl-C or an error saves the last completed update.
    while (run.next_step()) {
      const Loss loss = gan.train_discriminator();
      const double generator_loss = gan.train_generator().mean;
      sample_writer.record(loss.mean, generator_loss);
      run.add_log_value("generator_loss", generator_loss);
      run.end_step(loss);
      if (run.step() % options.sample_every == 0 && run.step() < training.steps)
        sample_writer.write_samples(gan.samples());
    }
    gan.check_updated();
    samples = gan.samples();
    for (const float value : samples.to_vector()) run.check_finite("generator's output", value);
  });
  if (!completed) {
    // After an abandoned step, several ranks can no longer gather the generator.
    if (run.get_communicator()->size() == 1) sample_writer.finish(gan.samples());
    return run.get_signal_exit_status();
  }
  run.finish([&] { sample_writer.finish(samples); });
  if (run.get_signal_exit_status() != 0) return run.get_signal_exit_status();
  run.print_memory_summary();
  return 0;
}

}  // namespace
}  // namespace cairn::apps::gan

int main(int argc, char** argv) {
  return cairn::apps::run_main("cairn-gan", [&] { return cairn::apps::gan::train(argc, argv); });
}
