#pragma once

#include "dynamic/family.h"

namespace systole::dynamic {

// Weighs fewer programs against less padding, for one tape of a family.
class BoundChoice {
 public:
  BoundChoice(const Tape& tape, Family& family, const std::vector<SizeMark>& marks);

  const padding::Bounds& bounds() const { return bounds_; }
  // Whether padded work of so many bytes is over `times` what the tape takes anyway.
  bool is_wasteful(double bytes, double times) const {
    return !has_given_ && bytes > times * (fixed_bytes_ + varying_bytes_);
  }
  // Lowers the family's least bound. Returns false if it is the lowest already.
  bool tighten();

 private:
  int64_t least_bound(const std::vector<Dims>& groups) const;
  void choose();
  template <class Visit>
  void for_each_result_size(const Visit& visit);

  const Tape& tape_;
  Family& family_;
  padding::Bounds bounds_;
  double fixed_bytes_, varying_bytes_ = 0;
  bool has_given_ = false;
};

}  // namespace systole::dynamic
